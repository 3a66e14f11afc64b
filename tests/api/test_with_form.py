"""`with Graph()`, calling a graph, and the decorators."""

import weakref

import numpy as np
import pytest
from support.graphs import OUT, SCALE, K, Q, T, V, assert_attended, attend, attention, buffers, handle_of, new_graph

import sdpa_graph as sg

q, k, v, _ = buffers().values()


def entered(*inputs, **options):
    with new_graph(**options) as graph:
        o, _ = graph.sdpa(*inputs or (q, k), v=v, attn_scale=SCALE, generate_stats=False)
        o.set_output(True).set_name("result").set_uid(9)
    return graph, o


@pytest.mark.parametrize(
    "inputs", [["sdpa.0::0", "sdpa.0::1", "sdpa.0::v"], [q, k, v], [1, "sdpa.0::k", v]], ids=range(3)
)
@pytest.mark.parametrize("output", ["sdpa.0::O", "result", 9])
def test_called_by_position(inputs, output):
    graph, _ = entered(inputs=inputs, outputs=[output])
    np.testing.assert_allclose(graph(k, v, q), attend(k, v, q), atol=4e-3)


def test_called_with_a_dict():
    graph, o = entered()
    given = {"sdpa.0::0": q, 2: k, "sdpa.0::v": v}
    assert graph(given) is given
    assert_attended({Q: q, K: k, V: v, OUT: given["sdpa.0::O"]})
    mine = graph({1: q, 2: k, 3: v, o: np.zeros_like(q)})
    assert len(mine) == 4 and (mine[o] == given["sdpa.0::O"]).all()
    with pytest.raises(RuntimeError, match=r"no array for sdpa 'sdpa\.0': V"):
        graph({1: q, 2: k})


def test_outputs_that_share_a_name_are_added_by_uid():
    graph = new_graph()
    x = graph.tensor_like(q).set_uid(7)
    negated, size = graph.neg(x).set_output(True), graph.abs(x).set_output(True)
    graph.build()
    results = graph({np.int64(7): q})
    assert graph(results) is results and len(results) == 3
    assert (results[negated.get_uid()] == -q).all() and (results[size.get_uid()] == abs(q)).all()


def test_two_arrays_for_one_tensor_are_refused():
    graph, _ = entered(q, q)
    graph({"sdpa.0::q": q, "sdpa.0::k": q, "sdpa.0::v": v})
    with pytest.raises(ValueError, match="is given two arrays"):
        graph({"sdpa.0::q": q, "sdpa.0::k": k, "sdpa.0::v": v})


def test_one_array_is_one_tensor_and_tuples_are_searched():
    seed, offset = np.ones((1, 1, 1, 1), np.int64), np.zeros((1, 1, 1, 1), np.int64)
    with new_graph(handle="auto") as graph:
        for name in ("", "named", ""):
            o, stats = graph.sdpa(q, q, q, dropout=(0.5, seed, offset), generate_stats=True, name=name)
        graph.set_io_tuples(
            ["named::q", "sdpa.0::dropout::1", "sdpa.2::dropout::2"], [o.set_output(True), "sdpa.2::Stats"]
        )
        stats.set_output(True)
    assert [x.shape[-1] for x in graph(q, seed, offset)] == [64, 1]


@pytest.mark.parametrize(
    ("message", "inputs", "outputs"),
    [
        ("no tensor of the graph goes by 'nobody'", ["nobody", k, v], [9]),
        ("listed twice", [q, k, v, 1], [9]),
        ("V is not virtual, but is neither", [q, k], [9]),
        ("is not virtual, but is neither", [q, k, v], []),
        ("no node writes it", [q, k], [9, v]),
        ("must be a list", "q", [9]),
    ],
)
def test_bad_io_tuples(message, inputs, outputs):
    with pytest.raises(ValueError, match=message):
        entered(inputs=inputs, outputs=outputs)


def test_misuse():
    graph, _ = entered()
    with pytest.raises(ValueError, match="set_io_tuples"):
        graph(q, k, v)
    with pytest.raises(RuntimeError, match="only once"), graph:
        pass
    with pytest.raises(ValueError, match="already used"), new_graph() as failed:
        failed.exp(failed.exp(q, name="x"), name="x")
    with pytest.raises(RuntimeError, match="not built"):
        failed({})
    with (
        pytest.raises(ValueError, match="is virtual"),
        new_graph(inputs=[q, "exp.0::OUT_0"], outputs=["neg.0::OUT_0"]) as g,
    ):
        g.neg(g.exp(q)).set_output(True)


def test_workspace_and_heuristics(toy):
    io = dict(inputs=[q, k, v], outputs=[9])
    entered(**io)[0](q, k, v)
    graph, _ = entered(**io, workspace_alloc=False)
    with pytest.raises(RuntimeError, match="pass a workspace of 384 bytes"):
        graph(q, k, v)
    graph(q, k, v, workspace=np.empty(384, np.uint8))
    entered(**io, heuristics=[sg.heur_mode.FALLBACK])[0](q, k, v)
    assert toy.ran == [1, 1]


def test_source_arrays_are_not_kept_alive():
    source = q.copy()
    graph, alive = entered(source, k), weakref.ref(source)
    del source
    assert graph and not alive()


def test_results_are_of_the_inputs_kind(place):
    inputs = list(buffers(device=place.device).values())[:3]
    with new_graph(place.device, inputs=inputs, outputs=["sdpa.0::O"]) as graph:
        graph.sdpa(*inputs, attn_scale=SCALE, generate_stats=False)[0].set_output(True)
    o = graph(*inputs)
    assert isinstance(o, sg.DeviceArray)
    assert_attended({Q: q, K: k, V: v, OUT: o})


def test_torch_in_gives_torch_out():
    torch = pytest.importorskip("torch")
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    with sg.Graph(handle="auto", io_data_type=torch.float32, inputs=["mm::A", "mm::B"], outputs=["mm::C"]) as graph:
        graph.matmul(A=a, B=b, name="mm").set_output(True)
    torch.testing.assert_close(graph(a, b), a.detach() @ b)


def test_decorators():
    @sg.jit(heur_modes=[sg.heur_mode.A])
    @sg.graph_cache(key_fn=lambda tokens: tokens, maxsize=2)
    def declare(tokens):
        with sg.graph(handle_of("cpu")) as (graph, tensors):
            assert tensors == []
            attention(graph, (2, 2, tokens, 64))
        assert graph.get_execution_plan_count() == 0
        return graph, [graph.query_tensor_attributes_of_uid(uid) for uid in (Q, OUT)]

    graph, uids = declare(24)
    graph.execute(pack := buffers(), None)
    assert_attended(pack)
    assert uids == [Q, OUT] and graph.query_tensor_attributes_of_uid(OUT).get_data_type() == T.HALF
    assert [declare(tokens)[0] is graph for tokens in (1, 24, 2, 24)] == [False, True, False, False]
