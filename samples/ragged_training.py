"""A causal forward and backward pass over sequences of different lengths, packed end to end with no padding."""

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg

LENGTHS, HEADS, DIM = [200, 37, 129], 4, 64
STARTS = np.cumsum([0, *LENGTHS])
handle = open_chip()


def on_device(values, dtype):
    return sg.DeviceArray.from_numpy(np.asarray(values, dtype), handle)


def column(values):
    return on_device(np.reshape(values, (-1, 1, 1, 1)), np.int32)


def run(node, inputs, outputs, **options):
    """Each buffer is (tokens, heads, width). Its tensor has the dims of a padded batch, and offsets in elements."""
    graph = sg.pygraph(io_data_type=sg.data_type.HALF, handle=handle)
    pack = {}

    def given(array):
        pack[tensor := graph.tensor_like(array)] = array
        return tensor

    def packed(tensor, buffer):
        row = HEADS * buffer.shape[2]
        tensor.set_dim([len(LENGTHS), HEADS, max(LENGTHS), buffer.shape[2]])
        tensor.set_stride([max(LENGTHS) * row, buffer.shape[2], row, 1]).set_ragged_offset(given(column(STARTS * row)))
        pack[tensor] = buffer
        return tensor

    lengths = given(column(LENGTHS))
    options.update(
        attn_scale=DIM**-0.5, use_causal_mask=True, use_padding_mask=True, seq_len_q=lengths, seq_len_kv=lengths
    )
    results = node(graph, *(packed(graph.tensor_like(x), x) for x in inputs), **options)
    for tensor, buffer in zip(results, outputs, strict=True):
        packed(tensor, buffer).set_output(True)
    graph.build()
    graph.execute(pack, sg.DeviceArray(graph.get_workspace_size(), handle=handle))
    sg.synchronize(handle)  # the workspace and the offsets must outlive the work
    print(f"{node.__name__}: {graph.get_plan_name_at_index(0)}, {graph.get_workspace_size():,} bytes of workspace")


tokens = sum(LENGTHS)
q, k, v, do = (on_device(x, np.float16) for x in np.random.default_rng(0).standard_normal((4, tokens, HEADS, DIM)))
o, dq, dk, dv = (sg.DeviceArray(q.shape, np.float16, handle) for _ in range(4))
stats = sg.DeviceArray((tokens, HEADS, 1), np.float32, handle)

run(sg.pygraph.sdpa, (q, k, v), (o, stats), generate_stats=True)
run(
    sg.pygraph.sdpa_backward,
    (q, k, v, o, do, stats),
    (dq, dk, dv),
    max_total_seq_len_q=tokens,
    max_total_seq_len_kv=tokens,
)

for start, length in zip(STARTS, LENGTHS, strict=False):
    own = [x.numpy()[start : start + length].swapaxes(0, 1) for x in (q, k, v, do, o, dq, dk, dv)]
    wanted = reference_attention(*own[:3], DIM**-0.5, visible=np.tri(length, dtype=bool), do=own[3])
    errors = map(check, ("O", "dQ", "dK", "dV"), own[4:], wanted)
    print(f"{length:4} tokens: O and the gradients are right, to {max(errors):.1e}")
