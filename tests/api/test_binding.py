"""Variant packs: the kinds of buffer, the checks that come before anything is written, and memory over many calls."""

import gc
import itertools
import math
import random
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.graphs import (
    DIM,
    OUT,
    K,
    Q,
    T,
    V,
    assert_attended,
    attention,
    buffers,
    built,
    dense,
    handle_of,
    new_graph,
    scalar,
    workspace_for,
)

import sdpa_graph as sg
from sdpa_graph.planning import dlpack
from sdpa_graph.problems.overlap import Footprint, overlap, overlaps_itself


class Foreign:
    """Speaks only DLPack, and may claim to be on a GPU."""

    def __init__(self, array, device=None, legacy=False):
        self.array, self.device, self.legacy, self.streams = array, device or (1, 0), legacy, []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **versioned):
        if self.legacy and versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**versioned)
        tensor, _ = dlpack.peek(capsule)
        tensor.device_type, tensor.device_id = self.device
        return capsule


KINDS = {
    "numpy": lambda x: x,
    "bytes": lambda x: x.view(np.uint8),
    "another_shape": lambda x: x.reshape(-1)[:1],
    "as_strided": lambda x: as_strided(x, (1,), (2,)),
    "address": lambda x: x.ctypes.data,
    "numpy_address": lambda x: np.uint64(x.ctypes.data),
    "dlpack": Foreign,
    "legacy_dlpack": lambda x: Foreign(x, legacy=True),
    "torch": lambda x: pytest.importorskip("torch").from_numpy(x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_buffer(kind):
    graph = built(attention())
    for seed in range(2):
        pack = buffers(seed=seed)
        graph.execute({uid: KINDS[kind](x) for uid, x in pack.items()} | {None: None, 99: "unused"}, None)
        assert_attended(pack)


def test_keys_may_be_tensors_of_a_graph_with_the_same_uids():
    pack, twin = buffers(), attention()
    built(attention()).execute({twin.query_tensor_attributes_of_uid(uid): x for uid, x in pack.items()}, 0)
    assert_attended(pack)


def read_only(x):
    return np.broadcast_to(x, x.shape)


SPOILED = {
    "V, UID 3, is missing": lambda p: {V: None},
    "declared HALF, but its buffer is BFLOAT16": lambda p: {K: p[K].view(ml_dtypes.bfloat16)},
    "needs 12288 bytes, but its buffer has 6144": lambda p: {K: p[K][:1].copy()},
    "needs 12288 bytes, but its buffer has 12286": lambda p: {K: p[K].copy().reshape(-1)[1:]},
    "its buffer has 6144 from": lambda p: {K: Foreign(p[K][:1])},
    "has 2 from": lambda p: {K: np.broadcast_to(np.float16(1), DIM)},
    "a buffer on cuda:1": lambda p: {Q: Foreign(p[Q], (2, 1))},
    "a buffer on hip:0": lambda p: {Q: Foreign(p[Q], (10, 0))},
    "its buffer is read-only": lambda p: {OUT: read_only(p[OUT])},
    "read-only": lambda p: {OUT: Foreign(read_only(p[OUT]))},
    "the address 0": lambda p: {Q: 0},
    "aligned to 2": lambda p: {Q: p[Q].ctypes.data + 1},
    "overlaps that of sdpa: K": lambda p: {K: p[OUT]},
}


@pytest.mark.parametrize("message", SPOILED)
def test_bad_pack_is_refused_before_anything_is_written(message):
    graph, pack = built(attention()), buffers()
    graph.execute(buffers(), None)
    with pytest.raises(ValueError, match=message):
        graph.execute(pack | SPOILED[message](pack), None)
    assert np.isnan(pack[OUT]).all()


def test_torch_tensors_are_checked_on_every_call():
    torch = pytest.importorskip("torch")
    graph, pack = built(attention()), {uid: torch.from_numpy(x) for uid, x in buffers().items()}
    graph.execute(pack, None)
    k = pack[K]
    for bad, message in (
        (k.bfloat16(), "BFLOAT16"),
        (k[:1].clone(), "needs"),
        (k[1:], "needs"),
        (k.to("meta"), "meta"),
    ):
        with pytest.raises(ValueError, match=message):
            graph.execute(pack | {K: bad}, None)
    assert new_graph().tensor_like(k.to(torch.float8_e4m3fn)).get_data_type() == T.FP8_E4M3
    assert new_graph().tensor_like(k.float().requires_grad_().mT).get_stride() == [3072, 1536, 1, 64]


def test_wrong_kinds_of_key_and_value():
    graph, pack = built(attention()), buffers()
    for change in ({"Q": pack[Q]}, {Q: [1.0]}, {Q: True}):
        with pytest.raises(TypeError):
            graph.execute(pack | change, None)
    with pytest.raises(RuntimeError, match="not built"):
        attention().execute(pack, None)


def test_workspace_is_checked(toy):
    graph, pack = built(attention()), buffers()
    memory = sg.DeviceArray(graph.get_workspace_size() + 16)
    for workspace, message in (
        (None, "is None"),
        (np.empty(16), "needs"),
        (memory.address + 8, "aligned to 16"),
        (pack[Q], "overlaps"),
    ):
        with pytest.raises(ValueError, match=f"the workspace.*{message}"):
            graph.execute(pack, workspace)
    assert not toy.ran
    graph.execute(pack, memory.address + 16)
    assert_attended(pack)


@pytest.mark.parametrize(
    ("device", "stream", "told"), [(2, 0, 1), (2, 77, 77), (10, 0, 0), (2, None, None), (1, 77, None)]
)
def test_dlpack_producer_is_told_the_stream(device, stream, told):
    array = Foreign(np.zeros(4), (device, 0))
    dlpack.capsule_of(array, stream)
    assert array.streams == [told]


def test_dlpack_copy_is_refused():
    class Copying(Foreign):
        def __dlpack__(self, **options):
            return super().__dlpack__(copy=True, **options)

    pack = buffers()
    with pytest.raises(TypeError, match="only a copy"):
        built(attention()).execute(pack | {OUT: Copying(pack[OUT])}, None)


def test_pass_by_value_is_read_on_each_call():
    graph, pack = built(attention(more=lambda g: dict(attn_scale=scalar(g, is_pass_by_value=True, uid=9)))), buffers()
    scale = np.zeros(1, np.float32)
    for scale[0] in (0.25, 0.0625):
        graph.execute(pack | {9: scale}, None)
        assert_attended(pack, scale=scale[0])


def test_interleaved_slices_of_one_buffer_are_legal():
    fused = np.random.default_rng(0).standard_normal((2, 24, 4, 2, 64)).astype(np.float16)
    arrays = list(fused.transpose(2, 0, 3, 1, 4))
    graph = new_graph()
    tensors = [graph.tensor_like(x) for x in arrays[:3]]
    o = (
        graph.sdpa(*tensors, attn_scale=0.125, generate_stats=False)[0]
        .set_output(True)
        .set_stride(tensors[0].get_stride())
    )
    built(graph).execute(dict(zip((*tensors, o), arrays, strict=True)), None)
    assert_attended(dict(zip((Q, K, V, OUT), arrays, strict=True)))
    with pytest.raises(ValueError, match="overlaps"):
        graph.execute(dict(zip((*tensors, o), (*arrays[:3], arrays[3].ctypes.data - 2), strict=True)), None)


@pytest.mark.parametrize("stride", [(0, 1536, 64, 1), (3072, 1536, 63, 1), (1600, 1536, 64, 1)])
def test_output_that_overlaps_itself_is_refused(stride):
    graph = attention()
    graph.query_tensor_attributes_of_uid(OUT).set_stride(stride)
    with pytest.raises(ValueError, match="overlap each other"):
        graph.validate()


def test_strides_that_move_no_address_count_for_nothing():
    graph, pack = attention(q=(1, 1, 24, 64)), buffers((1, 1, 24, 64))
    graph.query_tensor_attributes_of_uid(OUT).set_stride((2**62 + 1, 0, 64, 1))
    built(graph).execute(pack, None)
    assert_attended(pack)


def test_overlap_agrees_with_counting():
    draw = random.Random(0)

    def layout():
        axes = tuple(sorted((draw.randint(0, 12), draw.randint(2, 4)) for _ in range(draw.randint(0, 3))))
        elements = [sum(at) for at in itertools.product(*([n * step for n in range(size)] for step, size in axes))]
        itemsize = draw.choice((1, 2, 4))
        return Footprint(itemsize, axes), [n * itemsize + byte for n in elements for byte in range(itemsize)]

    for _ in range(500):
        (a, a_bytes), (b, b_bytes), distance = layout(), layout(), draw.randint(0, 40)
        assert overlaps_itself(a) == (len(set(a_bytes)) < len(a_bytes))
        assert overlap(a, b, distance) == bool(set(a_bytes) & {n + distance for n in b_bytes})


def test_device_array_round_trips(place):
    handle = handle_of(place.device)
    values = np.arange(24).reshape(2, 3, 4).astype(ml_dtypes.bfloat16).transpose(1, 2, 0)
    array = sg.DeviceArray.from_numpy(values, handle)
    assert (array.shape, array.strides, array.nbytes) == ((3, 4, 2), (4, 1, 12), 48)
    for new in (values, values.copy(), values[::-1], [1, 2], 0, 1.5):
        assert (array.copy_from(new).numpy() == np.asarray(new)).all()
    assert sg.DeviceArray((0, 3), T.FLOAT, handle).numpy().shape == (0, 3)
    assert sg.DeviceArray.from_numpy(np.array(7), handle).numpy() == 7
    assert len(sg.time_ms(lambda: None, handle, repeats=3)) == 3


def test_dlpack_export_shares_memory_and_keeps_it_alive():
    array = sg.DeviceArray((2, 3), np.float32, strides=(1, 2)).copy_from(0)
    shared, alive = np.from_dlpack(array), weakref.ref(array)
    array.copy_from([[1, 2, 3], [4, 5, 6]])
    del array
    assert alive() and shared.tolist() == [[1, 2, 3], [4, 5, 6]]
    del shared
    assert not alive()


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.bool_, np.int32]
)
def test_torch_reads_our_arrays_and_we_read_its_capsules(dtype, place):
    torch = pytest.importorskip("torch")
    if place.is_gpu and not torch.cuda.is_available():
        pytest.skip("torch was built for the CPU alone")
    values = np.array([[0, 1, 2], [3, 4, 6]]).astype(dtype).T
    array = sg.DeviceArray.from_numpy(values, handle_of(place.device))
    tensor = torch.from_dlpack(array)
    assert (tensor.data_ptr(), tensor.is_cuda) == (array.address, place.is_gpu)
    assert tensor.float().tolist() == values.astype(np.float32).tolist()
    hidden = type("Hidden", (), {"__dlpack__": tensor.__dlpack__, "__dlpack_device__": tensor.__dlpack_device__})
    assert repr(new_graph().tensor_like(hidden())) == repr(new_graph().tensor_like(values))


def test_one_plan_from_eight_threads(place):
    graph = built(attention(new_graph(place.device)))

    def work(seed):
        pack = buffers(seed=seed, device=place.device)
        workspace = workspace_for(graph, place.device)
        for _ in range(20 if place.is_gpu else 2):
            graph.execute(pack, workspace)
        assert_attended(pack)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(32)))


def growth_in_bytes(work, calls):
    """The lesser growth over two runs of so many calls, after a first that fills every bounded cache.

    A leak shows in both. A table that earlier tests had nearly filled is resized in only one.
    """
    tracemalloc.start()
    try:
        sizes = []
        for start in (0, calls, 2 * calls):
            for n in range(start, start + calls):
                work(n)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return min(sizes[1] - sizes[0], sizes[2] - sizes[1])
    finally:
        tracemalloc.stop()


def test_graphs_that_are_dropped_leave_nothing():
    def work(n):
        built(attention(q=(1, 2, n + 1, 8), score_mod=lambda g, s: g.tanh(s))).key()

    assert growth_in_bytes(work, 400) < 4096


def test_dropping_a_graph_needs_no_garbage_collector():
    gc.disable()
    try:
        graph = built(attention(score_mod=lambda g, s: g.tanh(s)))
        graph.execute(buffers(), None)
        alive = [weakref.ref(graph), weakref.ref(graph._plan)]
        del graph
        assert not any(reference() for reference in alive)
    finally:
        gc.enable()


def test_executions_at_ever_new_addresses_leave_nothing():
    graph = new_graph(io_data_type=T.FLOAT)
    x = dense(graph, (4,))
    y, calls = graph.neg(x).set_output(True), 1024
    built(graph)
    memory, out = np.arange(3 * calls + 4, dtype=np.float32), np.full(4, math.nan, np.float32)
    source, target = memory.ctypes.data, out.ctypes.data
    assert growth_in_bytes(lambda n: graph.execute({x: source + 4 * n, y: target}, None), calls) < 4096
    assert out[0] == 1 - 3 * calls


def test_a_launcher_follows_its_addresses_and_checks_each_new_set():
    launch, packs = built(attention()).launcher([OUT, Q, K, V]), [buffers(seed=n) for n in range(2)]
    for pack in packs * 2:
        pack[OUT].fill(np.nan)
        launch(*[pack[uid].ctypes.data for uid in (OUT, Q, K, V)], 0)
        assert_attended(pack)
    out, q, k, v = (pack[uid].ctypes.data for uid in (OUT, Q, K, V))
    for _ in range(2):
        with pytest.raises(ValueError, match="overlaps"):
            launch(q, q, k, v, 0)
    for given in ((out, q, k, v), (pack[OUT], q, k, v, 0), (out, q, k, v, None)):
        with pytest.raises(TypeError, match="takes 5 ints"):
            launch(*given)
    with pytest.raises(ValueError, match="missing from the pack"):
        built(attention()).launcher([OUT, Q, K])(out, q, k, 0)
    with pytest.raises(RuntimeError, match="not built"):
        attention().launcher([OUT, Q, K, V])
