"""Long runs and long sequences."""

import gc
import mmap
from pathlib import Path

import numpy as np
import pytest
from support.graphs import OUT, SCALE, K, Q, V, attention, buffers, built, dense, gradients, new_graph, workspace_for

import sdpa_graph as sg

D_OUT, DQ, DK, DV = range(101, 105)
on_a_gpu = pytest.mark.places(where=lambda place: place.is_gpu)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@on_a_gpu
def test_many_executions_and_graphs_leave_memory_flat(place, monkeypatch):
    """Other processes may share the card, so this counts our own allocations and loaded kernels."""
    graph, pack = built(attention(new_graph(place.device))), buffers((2, 2, 64, 64), device=place.device)
    workspace, device = sg.DeviceArray(1 << 20, np.uint8, graph._placement.handle), graph._placement.device
    monkeypatch.setattr(device, "allocate", lambda size: pytest.fail("it allocated"))

    def footprint(executions, graphs):
        for _ in range(executions):
            graph.execute(pack, workspace)
        for n in range(graphs):
            built(attention(new_graph(place.device), (2, 2, n % 64 + 1, 64))).execute(pack, workspace)
        sg.synchronize()
        gc.collect()
        return np.array([len(device._functions), len(gc.get_objects()), resident_bytes()])

    before = footprint(5_000, 500)
    kernels, objects, resident = footprint(100_000, 10_000) - before
    assert kernels == 0 and objects < 500 and resident < 4 << 20


@pytest.mark.parametrize("declare", [attention, gradients])
@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942"])
def test_workspace_grows_no_faster_than_the_tokens(declare, chip):
    def size(tokens):
        graph = new_graph(None, device_property=sg.create_device_properties(chip))
        return declare(graph, (2, 32, tokens, 128), use_causal_mask=True).explain().verdicts[0].workspace_bytes

    assert size(160_000) <= 10.1 * size(16_000)


@on_a_gpu
def test_last_rows_of_160_000_tokens(place):
    """Under a causal mask, the last rows of O and of every gradient depend on the last queries alone."""
    dim, rows, graph = (1, 1, 160_000, 64), 200, new_graph(place.device)
    q, k, v, do = (dense(graph, dim, uid=uid) for uid in (Q, K, V, D_OUT))
    options = dict(attn_scale=SCALE, use_causal_mask=True)
    o, stats = graph.sdpa(q, k, v, generate_stats=True, **options)
    o.set_output(True).set_uid(OUT)
    for uid, gradient in zip((DQ, DK, DV), graph.sdpa_backward(q, k, v, o, do, stats, **options), strict=True):
        gradient.set_output(True).set_uid(uid)
    pack = buffers(dim, device=place.device)
    pack |= zip((D_OUT, DQ, DK, DV), buffers(dim, 1, place.device).values(), strict=True)
    built(graph).execute(pack, workspace_for(graph, place.device))

    q, k, v, do = (pack[uid].numpy()[0, 0].astype(np.float64) for uid in (Q, K, V, D_OUT))
    q, do = q[-rows:], do[-rows:]
    p = np.tril(np.exp(SCALE * q @ k.T), len(k) - rows)
    p /= p.sum(1, keepdims=True)
    o = p @ v
    ds = SCALE * p * (do @ v.T - (do * o).sum(1, keepdims=True))
    wanted = {OUT: o, DQ: ds @ k, DK: ds[:, -rows:].T @ q, DV: p[:, -rows:].T @ do}
    for uid, want in wanted.items():
        got = pack[uid].numpy()[0, 0, -rows:]
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want), uid  # P and dS are subnormal in fp16
