"""Graphs of several nodes: what is fused, what is stored in the workspace, and that the results are right."""

import random

import numpy as np
import pytest
from support.graphs import T, attend, built, dense, handle_of, new_graph
from support.places import CDNA

import sdpa_graph as sg
from sdpa_graph.problems.matmul import Matmul


def steps(declare):
    """Each problem in short: "P" is pointwise, and "M" a matmul with its prologues (a, b) and epilogue (e)."""
    graph = new_graph(intermediate_data_type=T.FLOAT)
    x, w, row = dense(graph, (2, 8, 8)), dense(graph, (8, 8)), dense(graph, (8,))
    for result in np.atleast_1d(declare(graph, x, w, row)):
        result.set_output(True)
    lowered = built(graph)._lowered
    parts = [
        zip("abe", (p.a_prologue, p.b_prologue, p.epilogue), strict=True) if isinstance(p, Matmul) else None
        for p in lowered.problems
    ]
    short = ["M" + "".join(n for n, used in part if used) if part else "P" for part in parts]
    return " ".join(short), len(lowered.virtuals)


@pytest.mark.parametrize(
    ("declare", "want"),
    [
        (lambda g, x, w, row: g.relu(g.bias(g.matmul(x, w), row)), ("Me", 0)),
        (lambda g, x, w, row: g.matmul(g.mul(row, x), g.tanh(w)), ("Mab", 0)),
        (lambda g, x, w, row: g.identity(g.matmul(g.identity(x).set_data_type(T.HALF), w)), ("M", 0)),
        (lambda g, x, w, row: g.matmul(g.gelu(g.matmul(x, w)), w), ("Me M", 1)),
        (lambda g, x, w, row: g.mul(g.swish(g.matmul(x, w)), g.matmul(w, x)), ("M Me", 1)),
        (lambda g, x, w, row: [c := g.matmul(x, w), g.exp(c)], ("M P", 0)),
        (lambda g, x, w, row: [g.neg(c := g.matmul(x, w)), g.exp(c)], ("M P P", 1)),
        (lambda g, x, w, row: g.add(g.matmul(w, w), x), ("M P", 1)),
        (lambda g, x, w, row: g.matmul(g.mul(row, dense(g, (8, 1))), w), ("P M", 1)),
        (lambda g, x, w, row: g.exp(g.add(g.neg(x), g.abs(row))), ("P", 0)),
    ],
    ids=["epilogue", "prologues", "casts", "mlp", "gated", "kept", "shared", "broadcast", "outer_product", "chain"],
)
def test_what_is_fused(declare, want):
    assert steps(declare) == want


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        (T.INT8, T.BFLOAT16, T.BFLOAT16),
        (T.FP8_E4M3, T.FP8_E5M2, T.HALF),
        (T.HALF, T.BFLOAT16, T.FLOAT),
        (T.INT32, T.HALF, T.FLOAT),
    ],
)
def test_factors_are_multiplied_in_a_type_that_holds_both(a, b, want):
    graph = new_graph()
    graph.matmul(dense(graph, (4, 4), a), dense(graph, (4, 4), b)).set_output(True)
    assert built(graph)._lowered.problems[0].dtype == want


def run(graph, pack, outputs, device):
    """With a workspace of garbage that is aligned to no more than 16 bytes."""
    handle = handle_of(device)
    pack = {tensor: sg.DeviceArray.from_numpy(x, handle) for tensor, x in pack.items()}
    for tensor in outputs:
        tensor.set_output(True)
    workspace = sg.DeviceArray(built(graph).get_workspace_size() + 32, np.uint8, handle).copy_from(255)
    pack |= {t: sg.DeviceArray(t.get_dim(), t.get_data_type(), handle, strides=t.get_stride()) for t in outputs}
    graph.execute(pack, workspace.address + 16)
    assert (workspace.numpy()[np.r_[:16, -16:0]] == 255).all()
    return [pack[tensor].numpy() for tensor in outputs]


@pytest.fixture
def pointwise_kernels(place, monkeypatch):
    """The engine `hopper` leaves stand-alone pointwise work to `portable`."""
    if place.engine == "hopper":
        monkeypatch.delenv("SDPA_GRAPH_ENGINE")


@pytest.mark.emulated(CDNA)
def test_projection_attention_projection(place):
    draw, graph = np.random.default_rng(0), new_graph(place.device, intermediate_data_type=T.HALF)
    x = draw.standard_normal((2, 1, 24, 64)).astype(np.float16)
    weights = (draw.standard_normal((4, 1, 2, 64, 64)) / 8).astype(np.float16)
    pack = {graph.tensor_like(array): array for array in (x, *weights)}
    tokens, *projections, last = pack
    o, _ = graph.sdpa(*(graph.matmul(tokens, w) for w in projections), attn_scale=0.125, generate_stats=False)
    [got] = run(graph, pack, [graph.matmul(o, last)], place.device)
    np.testing.assert_allclose(got, attend(*(x.astype(np.float64) @ w for w in weights[:3])) @ weights[3], atol=1e-2)


def test_each_node_keeps_its_own_score_mod_and_reads_computed_tensors():
    draw, graph = np.random.default_rng(0), new_graph(io_data_type=T.FLOAT)
    x, slope = draw.standard_normal((1, 2, 9, 8), np.float32), np.float32([1, 2]).reshape(1, 2, 1, 1)
    pack = {graph.tensor_like(array): array for array in (x, slope)}
    tokens, negated = next(iter(pack)), graph.neg(list(pack)[1])
    three = graph.tensor_scalar(3, sg.scalar_type.RUNTIME_PARAM)
    mods = [
        lambda g, s: g.mul(g.tanh(s), negated),
        lambda g, s: graph.min(s, three),
        lambda g, s: g.gen_index(negated, 3),
    ]
    outputs = [graph.sdpa(tokens, tokens, tokens, score_mod=mod, generate_stats=False)[0] for mod in mods]
    wanted = [lambda s: -slope * np.tanh(s), lambda s: np.minimum(s, 3), lambda s: 0 * s]
    for got, mod in zip(run(graph, pack, outputs, "cpu"), wanted, strict=True):
        np.testing.assert_allclose(got, attend(x, x, x, 1.0, mod), atol=1e-5)


@pytest.mark.emulated(CDNA)
def test_ragged_offsets_may_be_computed_in_the_graph(place, pointwise_kernels):
    graph, x = new_graph(place.device), np.random.default_rng(0).standard_normal((48, 2, 64)).astype(np.float16)
    starts, lengths = np.int32([0, 7, 31]).reshape(3, 1, 1, 1), np.int32([7, 24]).reshape(2, 1, 1, 1)
    stride, width = (3072, 64, 128, 1), graph.tensor_scalar(128, sg.scalar_type.RUNTIME_PARAM)
    pack = {graph.tensor((2, 2, 24, 64), stride): x} | {graph.tensor_like(array): array for array in (starts, lengths)}
    tokens, first, live = pack
    o, _ = graph.sdpa(
        *[tokens] * 3, attn_scale=0.125, generate_stats=False, use_padding_mask=True, seq_len_q=live, seq_len_kv=live
    )
    for tensor in (tokens, o.set_stride(stride)):
        tensor.set_ragged_offset(graph.mul(first, width).set_data_type(T.INT32))
    [got] = run(graph, pack, [o], place.device)
    for rows in (slice(0, 7), slice(7, 31)):
        sequence = x[rows].swapaxes(0, 1)
        packed = got.swapaxes(1, 2).reshape(x.shape)[rows].swapaxes(0, 1)
        np.testing.assert_allclose(packed, attend(sequence, sequence, sequence), atol=4e-3)


def test_forward_and_backward_in_one_graph_with_virtual_o_and_stats():
    graph, x = new_graph(io_data_type=T.FLOAT), np.random.default_rng(0).standard_normal((4, 1, 2, 9, 8), np.float32)
    pack = {graph.tensor_like(array): array for array in x}
    q, k, v, do = pack
    o, stats = graph.sdpa(q, k, v, generate_stats=True)
    [dv] = run(graph, pack, graph.sdpa_backward(q, k, v, o, do, stats)[2:], "cpu")
    np.testing.assert_allclose(dv, attend(x[0], x[1], np.eye(9), 1.0).mT @ x[3], atol=1e-5)


def test_compute_and_virtual_types_are_honoured():
    graph, x = new_graph(io_data_type=T.FLOAT), np.float32([7, -7, 2049])
    tensor, two = graph.tensor_like(x), graph.tensor_scalar(2, sg.scalar_type.COMPILE_TIME_CONST)
    outputs = [
        graph.div(tensor, two, compute_data_type=T.INT32),
        graph.neg(graph.identity(tensor).set_data_type(T.HALF)),
        graph.cmp_gt(tensor, two, compute_data_type=T.BOOLEAN),
    ]
    results = [got.tolist() for got in run(graph, {tensor: x}, outputs, "cpu")]
    assert results == [[3, -3, 1024], [-7, 7, -2048], [1, 0, 1]]


@pytest.mark.parametrize("kind", sg.scalar_type, ids=str)
def test_a_constant_is_cast_to_the_type_that_it_is_given(kind, place, pointwise_kernels):
    graph, x = new_graph(place.device), np.random.default_rng(0).standard_normal((1, 2, 24, 64)).astype(np.float16)
    tensor, scale = graph.tensor_like(x), graph.tensor_scalar(0.13, kind).set_data_type(T.FP8_E5M2)
    outputs = [
        graph.mul(tensor, graph.tensor_scalar(2.5, kind).set_data_type(T.INT32)),
        graph.sdpa(tensor, tensor, tensor, attn_scale=scale, generate_stats=False)[0],
    ]
    doubled, o = run(graph, {tensor: x}, outputs, place.device)
    assert (doubled == 2 * x).all()
    np.testing.assert_allclose(o, attend(x, x, x, 0.125), atol=4e-3)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    draw, numbers, graph = random.Random(seed), np.random.default_rng(seed), new_graph(io_data_type=T.FLOAT)
    arrays = [numbers.uniform(-0.5, 0.5, dim).astype(np.float32) for dim in ((2, 5, 5), (5, 5), (1, 5), (2, 5, 1))]
    pack = {graph.tensor_like(x): x for x in arrays}
    values = {tensor: x.astype(np.float64) for tensor, x in pack.items()}
    ops = dict(matmul=np.matmul, add=np.add, mul=np.multiply, tanh=np.tanh, identity=np.positive)
    while len(values) < 16:
        op = draw.choice([*ops, "matmul"])
        inputs = [draw.choice(list(values)[-draw.choice((2, 16)) :]) for _ in range(ops[op].nin)]
        if op != "matmul" or values[inputs[0]].shape[-1] == values[inputs[1]].shape[-2]:
            values[getattr(graph, op)(*inputs)] = ops[op](*map(values.get, inputs))
    outputs = [list(values)[-1], *draw.sample(list(values)[4:-1], draw.randint(0, 3))]
    for tensor, got in zip(outputs, run(graph, pack, outputs, "cpu"), strict=True):
        np.testing.assert_allclose(got, values[tensor], rtol=1e-4, atol=1e-5)
