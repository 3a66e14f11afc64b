"""A score_mod that soft-caps the scores and keeps each token inside its document. Backward differentiates it."""

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg

HEADS, TOKENS, DIM, CAP, SCALE = 4, 192, 64, 2.0, 0.125
DOCUMENTS = np.repeat(np.arange(3, dtype=np.int32), [100, 30, 62])
handle = open_chip()

arrays = np.random.default_rng(0).standard_normal((4, 1, HEADS, TOKENS, DIM)).astype(np.float16)
q, k, v, do = (sg.DeviceArray.from_numpy(x, handle) for x in arrays)
of_query = sg.DeviceArray.from_numpy(DOCUMENTS.reshape(1, 1, TOKENS, 1), handle)
of_key = sg.DeviceArray.from_numpy(DOCUMENTS.reshape(1, 1, 1, TOKENS), handle)


def capped_within_documents(graph, score):
    """Traced once, and compiled into the kernel. The documents are read on each run, so they may change."""
    cap, hidden = (graph.tensor_scalar(x, sg.scalar_type.COMPILE_TIME_CONST) for x in (CAP, -np.inf))
    capped = graph.mul(graph.tanh(graph.div(score, cap)), cap)
    return graph.binary_select(capped, hidden, graph.cmp_eq(of_query, of_key))


def run(node, *inputs, **options):
    with sg.Graph(handle=handle, io_data_type=sg.data_type.HALF) as graph:
        outputs = node(
            graph, *inputs, attn_scale=SCALE, use_causal_mask=True, score_mod=capped_within_documents, **options
        )
        graph.set_io_tuples([*inputs, of_query, of_key], [x.set_output(True) for x in outputs])
    print(f"{node.__name__}: {graph.get_plan_name_at_index(0)}")
    results = graph(*inputs, of_query, of_key)
    sg.synchronize(handle)  # the graph owns the workspace, which must outlive the work
    return results


o, stats = run(sg.Graph.sdpa, q, k, v, generate_stats=True)
gradients = run(sg.Graph.sdpa_backward, q, k, v, o, do, stats)

wanted = reference_attention(
    *arrays[:3],
    SCALE,
    visible=np.tri(TOKENS, dtype=bool) & np.equal.outer(DOCUMENTS, DOCUMENTS),
    do=arrays[3],
    score_mod=lambda s: CAP * np.tanh(s / CAP),
    slope=lambda s: 1 / np.cosh(s / CAP) ** 2,
)
for name, got, want in zip(("O", "dQ", "dK", "dV"), (o, *gradients), wanted, strict=True):
    print(f"{name}: error {check(name, got.numpy(), want):.1e}")
