"""What building costs on the default GPU: cold, from the disk cache in a new process, and for 200 other shapes.

With a chip's name, such as sm_90, it builds for that chip and needs no GPU.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from _shapes import Shape

import sdpa_graph as sg

MODEL = Shape(4, 16, 16, 2048, 2048, 128, causal=True)
CHIP = sys.argv[1] if len(sys.argv) > 1 else None


def placement():
    """Starts the driver, which is not counted."""
    if CHIP:
        return dict(device_property=sg.create_device_properties(CHIP))
    handle = sg.create_handle()
    sg.DeviceArray(1, np.uint8, handle)
    return dict(handle=handle)


def build_ms(shape, backward, options):
    start = time.perf_counter()
    shape.declare(backward, **options).build()
    return (time.perf_counter() - start) * 1e3


def first_build_ms(backward):
    return build_ms(MODEL, backward, placement())


def other_builds_ms(backward):
    options, batches = placement(), np.random.default_rng(0).integers(1, 33, 200).tolist()
    lengths = np.geomspace(1, 16384, 200).astype(int) + np.arange(200)
    shapes = [MODEL._replace(batch=b, queries=n, keys=n) for b, n in zip(batches, lengths.tolist(), strict=True)]
    return [build_ms(shape, backward, options) for shape in shapes]


def in_new_process(function, backward):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, (backward,))


if __name__ == "__main__":
    print(CHIP or sg.describe_device())
    for backward, direction in enumerate(("forward", "backward")):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SDPA_GRAPH_CACHE_DIR"] = cache
            cold, warm = (in_new_process(first_build_ms, backward) for _ in range(2))
            others = statistics.median(in_new_process(other_builds_ms, backward))
            compiles = len(list(Path(cache).glob("*/*.bin")))
        print(
            f"{direction}: cold {cold:.0f} ms; warm, in a new process, {warm:.1f} ms;"
            f" 200 more shapes take {others:.2f} ms each (median), and {compiles} calls of the compiler in all"
        )
