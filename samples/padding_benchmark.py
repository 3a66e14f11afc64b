"""Time follows the live tokens, not the stored rows: four padded batches, then one ragged batch stored four ways."""

import statistics

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg

HEADS, DIM, ROWS = 16, 128, 1024
PADDED = [(1024, 1024, 1024, 1024), (1024, 960, 992, 896), (896, 768, 512, 640), (512, 384, 256, 320)]
TOKENS = (1024, 768, 512, 256)
STORED = [TOKENS, (1152, 896, 576, 320), (1536, 1152, 768, 384), (2048, 1536, 1024, 512)]


def run(handle, heads, lengths, stored, ragged):
    """The median time in ms, and the error. Sequence b has `lengths[b]` tokens at the start of `stored[b]` rows."""
    starts, random = np.cumsum([0, *stored]), np.random.default_rng(0)
    arrays = np.full((3, starts[-1], heads, DIM), np.nan, np.float16)  # the padding is never read
    for start, length in zip(starts, lengths, strict=False):
        arrays[:, start : start + length] = random.standard_normal((3, length, heads, DIM), np.float32)

    graph, pack = sg.pygraph(io_data_type=sg.data_type.HALF, handle=handle), {}

    def column(values):
        array = sg.DeviceArray.from_numpy(np.array(values, np.int32).reshape(-1, 1, 1, 1), handle)
        pack[tensor := graph.tensor_like(array)] = array
        return tensor

    # A ragged tensor's offsets, in elements, take the place of its batch stride.
    offsets = column(starts * heads * DIM) if ragged else None
    dim, stride = (len(lengths), heads, max(stored), DIM), (max(stored) * heads * DIM, DIM, heads * DIM, 1)
    q, k, v = (graph.tensor(dim, stride, ragged_offset=offsets) for _ in range(3))
    live = column(lengths)
    o, _ = graph.sdpa(
        q, k, v, attn_scale=DIM**-0.5, generate_stats=False, use_padding_mask=True, seq_len_q=live, seq_len_kv=live
    )
    o.set_output(True).set_ragged_offset(offsets)
    graph.build()

    pack |= {tensor: sg.DeviceArray.from_numpy(array, handle) for tensor, array in zip((q, k, v), arrays, strict=True)}
    pack[o] = sg.DeviceArray(arrays[0].shape, np.float16, handle)
    workspace = sg.DeviceArray(graph.get_workspace_size(), handle=handle)
    ms = statistics.median(sg.time_ms(lambda: graph.execute(pack, workspace), handle, repeats=9, flush_cache=True))

    errors, result = [], pack[o].numpy()
    for start, length in zip(starts, lengths, strict=False):
        got, queries, keys, values = (x[start : start + length].swapaxes(0, 1) for x in (result, *arrays))
        some = slice(None, None, -(-length // 32))  # of the queries, to keep the reference quick
        errors.append(check("O", got[:, some], reference_attention(queries[:, some], keys, values, DIM**-0.5)))
    return ms, max(errors)


def main():
    handle = open_chip()
    shrink = 1 if sg.describe_device(handle).startswith(("cuda", "hip")) else 4
    if shrink > 1:
        print(f"With no GPU, the heads and all lengths shrink to 1/{shrink}.")
    heads, first = HEADS // shrink, None
    print(f"fp16, 4 sequences, {heads} heads, head dim {DIM}. Work and time are relative to the first line.")
    print(f"{'batch':<7} {'stored':>6} {'live':>5} {'ms':>8} {'TFLOP/s':>8} {'work':>5} {'time':>5} {'error':>8}")
    cases = [("padded", lengths, (ROWS,) * 4) for lengths in PADDED] + [("ragged", TOKENS, rows) for rows in STORED]
    for kind, *counts in cases:
        lengths, stored = ([count // shrink for count in each] for each in counts)
        ms, error = run(handle, heads, lengths, stored, kind == "ragged")
        flops = 4 * heads * DIM * sum(length * length for length in lengths)
        first = first or (flops, ms)
        print(
            f"{kind:<7} {sum(stored):6} {sum(lengths):5} {ms:8.3f} {flops / ms / 1e9:8.3g} "
            f"{flops / first[0]:5.0%} {ms / first[1]:5.0%} {error:8.1e}"
        )


if __name__ == "__main__":
    main()
