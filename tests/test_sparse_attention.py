"""mask_mods, block lists and the gradients of a score_mod's tensors, through the graph."""

import copy

import numpy as np
import pytest
from support import absent_chips
from support.harness import check, check_forward
from support.places import CDNA, HOPPER

import sdpa_graph as sg
from sdpa_graph.cli.check.call import Call
from sdpa_graph.cli.check.cases import F32, Case
from sdpa_graph.cli.check.mask_mods import CUT, HIDDEN, WHOLE
from sdpa_graph.cli.check.reference import Expected
from sdpa_graph.cli.check.storage import Stored
from sdpa_graph.engines import blocks
from sdpa_graph.engines.hopper.forward_config import ForwardConfig
from sdpa_graph.function_keywords import plain_mask_keywords

SPARSE = Case(b=2, h=4, hk=2, sq=300, skv=430, sm_count=2)
CASES = {
    "learned_table": SPARSE.but(mask_mod="documents", score_mod="relative_bias", learns=True),
    "blocks_that_straddle_tiles": SPARSE.but(mask_mod="neighbours", block_lists=(48, 200, "h")),
    "dense_mask": SPARSE.but(mask_mod="dense", deterministic=True, bias="qk"),
    "lists_alone": SPARSE.but(block_lists=(256, 128, ""), right=0, lens_q=(300, 100), lens_kv=(430, 200)),
    "long_runs_of_wide_heads": SPARSE.but(mask_mod="prefix", b=1, h=2, hk=1, d=128),
    "decoding": Case(h=6, hk=2, sq=3, skv=900, mask_mod="neighbours", block_lists=(128, 128, "b")),
}


@pytest.mark.parametrize("name", CASES)
def test_cases(name, place):
    check(CASES[name], place)


@pytest.mark.emulated(HOPPER)
def test_heads_that_share_a_costly_mask_read_its_bits(place, monkeypatch):
    monkeypatch.setattr(blocks, "_FEWEST_STRIPS", 1)
    check(SPARSE.but(mask_mod="neighbours", block_lists=(128, 128, "")), place)


@pytest.mark.emulated(HOPPER)
@pytest.mark.places(where=lambda place: place.engine == "hopper")
@pytest.mark.parametrize(("warpgroups", "early", "left"), [(2, 6, 4500), (3, 0, None)])
def test_runs_of_whole_tiles_end_where_the_mask_or_the_band_cuts(warpgroups, early, left, place):
    """A warp finds such a run 31 tiles at a time, and these are longer."""
    case = Case(b=1, h=1, sq=200, skv=9000, d=64, mask_mod="prefix", left=left, bottom_right=left is not None)
    check_forward(case, place, ForwardConfig(warpgroups, early=early).name)


def test_listed_keys_are_masked_too(place):
    check_forward(Case(h=4, hk=2, sq=3, skv=300, key_indices=70, mask_mod="neighbours"), place)


@pytest.mark.places(where=lambda place: place.engine != "hopper")
@pytest.mark.emulated(CDNA)
def test_block_lists_of_a_mask_mod(place):
    call, states = Call(place, F32), np.full((2, 1, 3, 5), HIDDEN)
    first = call.input("first", np.array([0, 140], np.int32))
    made = call.graph.block_lists(lambda g, b, h, i, j: (j >= first[b]) & (j <= i + 140), (2, 1, 290, 330), (100, 70))
    states[0, 0] = [[WHOLE, WHOLE, CUT, CUT, HIDDEN], [WHOLE, WHOLE, WHOLE, CUT, CUT], [CUT] * 5]
    states[1, 0, :, 2:] = states[0, 0, :, 2:]
    wanted = {}
    for side, (lists, of) in enumerate(zip(made, (states, states.mT), strict=True)):
        for n, listed in enumerate((of == CUT, of == WHOLE)):
            for m, want in enumerate((listed.sum(3, keepdims=True), np.argsort(~listed, 3, kind="stable"))):
                wanted[name := f"list{side}{n}{m}"] = want
                call.output(name, Stored(call.device, want.shape, np.int32), Expected(want), lists[2 * n + m])
    call.build().execute()
    for name, want in wanted.items():
        np.testing.assert_array_equal(call.read(name), want)


@pytest.mark.places(where=lambda place: place.engine != "hopper")
def test_lists_made_in_the_same_graph(place):
    """With equal scores, a row's output is the mean of the values that it sees."""
    call, tokens = Call(place, F32), np.arange(300, dtype=F32).reshape(1, 1, -1, 1)
    zeros, values = call.input("zeros", 0 * tokens), call.input("values", tokens)
    causal = lambda g, b, h, i, j: i >= j  # noqa: E731
    lists, _ = call.graph.block_lists(causal, (1, 1, 300, 300))
    o, _ = call.graph.sdpa(zeros, zeros, values, mask_mod=causal, block_lists=lists, generate_stats=False)
    call.output("o", Stored(call.device, tokens.shape, F32), Expected(tokens / 2, 1e-3), o)
    call.build().execute().verify()


def sources(backward=False, window=100, width=96, tokens=4096, **options):
    def more(graph, _):
        doc = graph.tensor([tokens], [1], sg.data_type.INT32)
        return dict(mask_mod=lambda g, b, h, i, j: (i // width - j // width < window) & (doc[i] == doc[j]))

    graph = absent_chips.declare("sm_90", backward, sq=tokens, d=128, more=more, **options)
    return {launch.kernel.source for launch in graph._ranked().best().launches}


@pytest.mark.parametrize("backward", [False, True])
def test_new_numbers_and_lengths_compile_nothing(backward):
    assert sources(backward, window=7, width=50, tokens=40_000) <= sources(backward)


@pytest.mark.parametrize(
    ("mask_mod", "warpgroups"),
    [
        (lambda g, b, h, i, j: i + 5 >= j, 3),
        (lambda g, b, h, i, j: ((j < 100 * b) | (i >= j)) & (j < 3000), 3),
        (lambda g, b, h, i, j: (i >= j) & ((i - j < 1024) | (j < 64)), 2),
        (lambda g, b, h, i, j: (abs(i - j) < 300) | (j < 64), 2),
    ],
)
def test_only_masks_with_long_runs_get_tall_items_and_held_keys(mask_mod, warpgroups):
    plan = absent_chips.declare("sm_90", sq=8192, mask_mod=mask_mod)._ranked().best()
    assert plan.choices[0].config.warpgroups == warpgroups
    plan = absent_chips.declare("sm_90", True, sq=8192, d=128, mask_mod=mask_mod)._ranked().best()
    assert plan.choices[0].config.held_for_scores == (warpgroups == 3)


def test_heads_share_the_search_of_an_additive_mask():
    def workspace(heads):
        def more(graph, inputs):
            bias = absent_chips.tensor(graph, (1, 1, 4096, 4096))
            tensors = {"query": inputs[0], "key": inputs[1], "bias": bias}
            return {"bias": bias, **plain_mask_keywords(tensors, hides_more=False)}

        return absent_chips.declare("sm_90", h=heads, d=128, more=more)._ranked().best().workspace_bytes

    assert workspace(32) == workspace(16)


def declared(score_mod, **settings):
    graph = sg.pygraph(io_data_type=sg.data_type.FLOAT, handle=sg.create_handle("cpu"), **settings)
    q, k = graph.tensor([1, 1, 1, 1], [1, 1, 1, 1], uid=1), graph.tensor([1, 1, 3000, 1], [1, 1, 1, 1], uid=2)
    table = graph.tensor([2], [1], uid=3)
    o, _ = graph.sdpa(q, k, k, generate_stats=False, score_mod=lambda g, s: score_mod(s, *g.indices(s), table))
    o.set_output(True).set_uid(4)
    return graph


def test_operators_are_exact_and_survive_json():
    """Key 2049 is no fp16 number."""
    graph = declared(lambda s, b, h, i, j, t: s + t[(j - i == 2049) * 1], intermediate_data_type=sg.data_type.HALF)
    graph.build([sg.heur_mode.A])
    loaded = sg.pygraph(handle=sg.create_handle("cpu"))
    loaded.deserialize(graph.serialize())
    for each in (graph, loaded, copy.deepcopy(graph)):
        out = np.zeros(1, F32)
        each.execute({1: np.zeros(1, F32), 2: np.arange(3000, dtype=F32), 3: F32([-np.inf, 0]), 4: out}, None)
        assert out == 2049


def test_operators_outside_a_function():
    x = np.arange(6, dtype=F32)
    with sg.Graph(handle=sg.create_handle("cpu"), io_data_type=F32, inputs=["x"], outputs=["y"]) as graph:
        tensor = graph.tensor_like(x, "x")
        (1 - abs(-tensor) ** 2 / np.float32(4)).set_output(True).set_name("y")
        assert tensor == tensor != graph.tensor_like(x)
    np.testing.assert_allclose(np.asarray(graph(x)), 1 - x**2 / 4)


@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (lambda s, b, h, i, j, t: s if i == j else -s, TypeError, "no truth value"),
        (lambda s, b, h, i, j, t: t[i, j], ValueError, "takes 1 indices"),
        (lambda s, b, h, i, j, t: t[:1], TypeError, "one index for each"),
        (lambda s, b, h, i, j, t: (s * 2)[b, h, i, j], ValueError, "declared outside"),
    ],
)
def test_bad_functions(score_mod, error, words):
    with pytest.raises(error, match=words):
        declared(score_mod).validate()


def test_a_plan_with_overridable_shapes_has_room_for_its_lists():
    properties = sg.create_device_properties("sm_90")
    graph = sg.pygraph(io_data_type=sg.data_type.HALF, device_property=properties, is_override_shape_enabled=True)
    q, bits = absent_chips.tensor(graph, (8, 32, 16384, 64)), absent_chips.tensor(graph, (8, 32, 128, 16), "UINT8")
    graph.sdpa(q, q, q, block_mask=bits, generate_stats=False)[0].set_output(True)
    assert graph._ranked().best().workspace_bytes > 8 * 8 * 32 * 128 * 64
