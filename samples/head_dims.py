"""Attention at several head dims, equal and not: the tile config that each gets, its time, and its error."""

import argparse
import statistics

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg

HEAD_DIMS = [(32, 32), (64, 64), (128, 128), (256, 256), (128, 64), (64, 128), (128, 256), (256, 128), (32, 128)]


def count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def run(handle, batch, heads, tokens, dim_qk, dim_v):
    random, scale = np.random.default_rng(0), dim_qk**-0.5
    arrays = [
        random.standard_normal((batch, heads, tokens, d), np.float32).astype(np.float16)
        for d in (dim_qk, dim_qk, dim_v)
    ]
    q, k, v = (sg.DeviceArray.from_numpy(x, handle) for x in arrays)
    o = sg.DeviceArray(v.shape, np.float16, handle)

    graph = sg.pygraph(io_data_type=sg.data_type.HALF, handle=handle)
    pack = {graph.tensor_like(x): x for x in (q, k, v)}
    result, _ = graph.sdpa(*pack, attn_scale=scale, generate_stats=False)
    pack[result.set_output(True)] = o
    graph.build()
    workspace = sg.DeviceArray(graph.get_workspace_size(), handle=handle)
    ms = statistics.median(sg.time_ms(lambda: graph.execute(pack, workspace), handle, repeats=3))

    # The reference holds whole rows of scores, so long sequences check an even sample of their queries.
    rows = slice(None, None, -(-batch * heads * tokens * tokens // 2**24))
    want = reference_attention(arrays[0][:, :, rows], *arrays[1:], scale)
    error = check(f"O at head dims {dim_qk}/{dim_v}", o.numpy()[:, :, rows], want)
    flops = 2 * batch * heads * tokens * tokens * (dim_qk + dim_v)
    plan = graph.get_plan_name_at_index(0)
    print(f"{dim_qk:4} {dim_v:4} {flops:16,} {ms:10.3f} {flops / ms / 1e9:8.3f} {error:8.1e}  {plan}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=count, default=2)
    parser.add_argument("--nhead", type=count, default=8)
    parser.add_argument("--seqlen", type=count, default=128)
    parser.add_argument("--arch", help="a chip, such as gfx942 or sm_90; it is emulated if it is not here")
    args = parser.parse_args()
    handle = open_chip(args.arch)
    print(f"fp16, batch {args.batch}, {args.nhead} heads, {args.seqlen} tokens")
    print(f"{'dqk':>4} {'dv':>4} {'FLOPs':>16} {'ms':>10} {'TFLOP/s':>8} {'error':>8}  tile config")
    for dims in HEAD_DIMS:
        run(handle, args.batch, args.nhead, args.seqlen, *dims)


if __name__ == "__main__":
    main()
