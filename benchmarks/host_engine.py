"""The host engine's speed against torch's CPU attention, on one thread, and its memory at 32,768 tokens."""

import multiprocessing
import resource
import statistics
import time

import numpy as np
from _shapes import OUT, K, Q, Shape, V, runner
from threadpoolctl import threadpool_info, threadpool_limits

import sdpa_graph as sg

ROUNDS = 15


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def speed():
    import torch

    handle, shape = sg.create_handle("cpu"), Shape(1, 8, 8, 2048, 2048, 64)
    pack = shape.pack(handle, np.float32)
    ours = runner(shape.declare(False, np.float32, stats=False, handle=handle), pack, handle)
    inputs = [torch.from_dlpack(pack[uid]) for uid in (Q, K, V)]

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(*inputs)

    torch.set_num_threads(1)
    with threadpool_limits(1):
        ours()
        np.testing.assert_allclose(pack[OUT].numpy(), theirs(), atol=1e-5)
        pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(ROUNDS)]
    mine, torchs = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    blas = ", ".join(f"{x['internal_api']} for {x['architecture']}" for x in threadpool_info() if "architecture" in x)
    print(f"(1, 8, 2048, 64) fp32 forward: {mine:.0f} ms ({blas}); torch {torchs:.0f} ms; speed {torchs / mine:.2f}x")


def memory():
    handle, shape = sg.create_handle("cpu"), Shape(1, 1, 1, 32768, 32768, 64)
    pack = shape.pack(handle, np.float32)
    for backward in (False, True):
        runner(shape.declare(backward, np.float32, handle=handle), pack, handle)()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    print(f"(1, 1, 32768, 64) fp32 forward and backward: at most {peak / 1e6:.0f} MB resident")


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as fresh:  # a process that has not loaded torch
        fresh.apply(memory)
    speed()
