"""Attention forward and backward, as an integrator runs it: declare by UID, look up by key, build only on a miss."""

import statistics
import sys
import time

import numpy as np

import sdpa_graph as sg

B, H, S, D = 3, 4, 1024, 128
SCALE, ITERATIONS, TOLERANCE = D**-0.5, 5, 3e-3
Q, K, V, OUT, STATS, D_OUT, DQ, DK, DV = 1, 2, 3, 4, 5, 101, 102, 103, 104
DIM, STRIDE = (B, H, S, D), (H * S * D, S * D, D, 1)
STATS_DIM, STATS_STRIDE = (B, H, S, 1), (H * S, S, 1, 1)

handle = sg.create_handle()
print(f"device: {sg.describe_device(handle)}")


def new_graph(*uids):
    graph = sg.pygraph(io_data_type=sg.data_type.HALF, compute_data_type=sg.data_type.FLOAT, handle=handle)
    return graph, [graph.tensor(DIM, STRIDE, uid=uid) for uid in uids]


def declare_forward():
    graph, inputs = new_graph(Q, K, V)
    out, stats = graph.sdpa(*inputs, attn_scale=SCALE, use_causal_mask=True, generate_stats=True)
    out.set_output(True).set_uid(OUT).set_dim(DIM).set_stride(STRIDE)
    stats.set_output(True).set_uid(STATS).set_data_type(sg.data_type.FLOAT)
    return graph


def declare_backward():
    graph, inputs = new_graph(Q, K, V, OUT, D_OUT)
    stats = graph.tensor(STATS_DIM, STATS_STRIDE, sg.data_type.FLOAT, uid=STATS)
    gradients = graph.sdpa_backward(*inputs, stats, attn_scale=SCALE, use_causal_mask=True)
    for gradient, uid in zip(gradients, (DQ, DK, DV), strict=True):
        gradient.set_output(True).set_uid(uid).set_dim(DIM).set_stride(STRIDE)
    return graph


cache = {}


def lookup_or_build(name, graph):
    key = graph.key()
    if key in cache:
        print(f"{name}: hit")
    else:
        start = time.perf_counter()
        graph.build([sg.heur_mode.A, sg.heur_mode.FALLBACK])
        cache[key] = graph
        print(f"{name}: miss; built {graph.get_plan_name_at_index(0)} in {(time.perf_counter() - start) * 1e3:.1f} ms")
    return cache[key]


for _ in range(2):
    forward, backward = lookup_or_build("forward", declare_forward()), lookup_or_build("backward", declare_backward())

values = np.random.default_rng(0).standard_normal((4, *DIM), np.float32).astype(np.float16)
pack = {uid: sg.DeviceArray.from_numpy(x, handle) for uid, x in zip((Q, K, V, D_OUT), values, strict=True)}
pack |= {uid: sg.DeviceArray(DIM, np.float16, handle) for uid in (OUT, DQ, DK, DV)}
pack[STATS] = sg.DeviceArray(STATS_DIM, np.float32, handle)
workspace = sg.DeviceArray(max(forward.get_workspace_size(), backward.get_workspace_size()), np.uint8, handle)


def iteration():
    forward.execute(pack, workspace, handle)
    backward.execute(pack, workspace, handle)


times = sg.time_ms(iteration, handle, repeats=ITERATIONS)
print(f"{ITERATIONS} iterations, forward then backward: {statistics.median(times):.3f} ms each")


def reference(q, k, v, d_out):
    """One head's O, dQ, dK and dV."""
    weights = np.tril(np.exp(SCALE * q @ k.T))
    weights /= weights.sum(1, keepdims=True)
    d_weights = d_out @ v.T
    d_scores = SCALE * weights * (d_weights - (weights * d_weights).sum(1, keepdims=True))
    return weights @ v, d_scores @ k, d_scores.T @ q, weights.T @ d_out


heads = values.astype(np.float64).reshape(4, B * H, S, D).swapaxes(0, 1)
wanted = np.stack([reference(*head) for head in heads], axis=1).reshape(4, *DIM)
for name, uid, want in zip(("O", "dQ", "dK", "dV"), (OUT, DQ, DK, DV), wanted, strict=True):
    error = np.abs(pack[uid].numpy() - want).max() / np.abs(want).max()
    print(f"{name}: the worst error is {error:.1e} of the largest value")
    if not error <= TOLERANCE:
        sys.exit(f"{name} is wrong")
print("passed")
