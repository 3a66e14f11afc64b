"""Square matrix products of growing size. Sizes are run-time arguments, so they share kernels."""

import argparse
import statistics
import time

import ml_dtypes
import numpy as np
from _common import check, open_chip

import sdpa_graph as sg

SIZES = (256, 512, 1024, 2048, 4096)
# Each type's array type, graph type and tolerance: twice the error of rounding the largest result to 16 bits.
TYPES = {
    "fp16": (np.float16, sg.data_type.HALF, 1e-3),
    "bf16": (ml_dtypes.bfloat16, sg.data_type.BFLOAT16, 8e-3),
    "fp32": (np.float32, sg.data_type.FLOAT, 1e-5),
}


def run(handle, size, dtype, repeats):
    """The build's time and the product's, in ms, the error, and the plan's name."""
    array_type, graph_type, tolerance = TYPES[dtype]
    arrays = np.random.default_rng(size).standard_normal((2, 1, size, size), np.float32).astype(array_type)
    a, b = (sg.DeviceArray.from_numpy(x, handle) for x in arrays)
    c = sg.DeviceArray(a.shape, array_type, handle)

    start = time.perf_counter()
    graph = sg.pygraph(io_data_type=graph_type, compute_data_type=sg.data_type.FLOAT, handle=handle)
    pack = {graph.tensor_like(x): x for x in (a, b)}
    pack[graph.matmul(*pack).set_output(True)] = c
    graph.build()
    build_ms = (time.perf_counter() - start) * 1e3

    workspace = sg.DeviceArray(graph.get_workspace_size(), handle=handle)
    ms = statistics.median(sg.time_ms(lambda: graph.execute(pack, workspace), handle, repeats=repeats))
    rows = np.linspace(0, size - 1, min(size, 67), dtype=int)  # spread over the tiles, and over the rows of a tile
    want = arrays[0][:, rows].astype(np.float64) @ arrays[1].astype(np.float64)
    error = check(f"the product of size {size}", c.numpy()[:, rows], want, tolerance)
    return build_ms, ms, error, graph.get_plan_name_at_index(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=TYPES, default="fp16")
    parser.add_argument("--max-size", type=int, help="default: 4096 on a GPU, 1024 on a CPU, and 256 in emulation")
    parser.add_argument("--arch", help="a chip, such as gfx942 or sm_90; it is emulated if it is not here")
    args = parser.parse_args()
    if args.max_size is not None and args.max_size < SIZES[0]:
        parser.error(f"--max-size must be at least {SIZES[0]}")
    handle = open_chip(args.arch)
    kind = sg.describe_device(handle).split()[0].partition(":")[0]
    largest, repeats = {"cpu": (1024, 3), "emulate": (256, 1)}.get(kind, (SIZES[-1], 21))
    if largest < SIZES[-1] and not args.max_size:
        print(f"With no GPU, the sizes shrink to at most {largest}; --max-size asks for more.")

    print(f"{args.dtype}\n{'M=N=K':>6} {'build ms':>9} {'ms':>9} {'TFLOP/s':>8} {'error':>8} result  plan")
    total_build_ms = total_ms = total_flops = 0
    for size in (size for size in SIZES if size <= (args.max_size or largest)):
        build_ms, ms, error, plan = run(handle, size, args.dtype, repeats)
        print(f"{size:6} {build_ms:9.1f} {ms:9.3f} {2 * size**3 / ms / 1e9:8.3g} {error:8.1e} right   {plan}")
        total_build_ms, total_ms, total_flops = total_build_ms + build_ms, total_ms + ms, total_flops + 2 * size**3
    print(f"{'total':>6} {total_build_ms:9.1f} {total_ms:9.3f} {total_flops / total_ms / 1e9:8.3g}")


if __name__ == "__main__":
    main()
