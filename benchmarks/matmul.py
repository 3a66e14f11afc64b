"""Times the fp16 matmul node beside torch's product, which is cuBLAS's on NVIDIA. With no GPU the cases shrink."""

import statistics
import sys
from functools import partial

import torch
from _shapes import runner
from _turns import medians

import sdpa_graph as sg

DEVICE, SHRUNK_BY = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 64)
# Batch, M, N and K. The uneven ones are flat, tall or deep, or have rows that are not aligned to 16 bytes.
SHAPES = {
    "square": [*((1, 2**n, 2**n, 2**n) for n in range(8, 14)), (32, 512, 512, 512)],
    "uneven": [
        (1, 16, 14336, 4096),
        (1, 128, 4096, 14336),
        (1, 16384, 128, 1024),
        (1, 256, 256, 32768),
        (96, 200, 200, 64),
        (1, 3000, 5000, 1000),
        (1, 4095, 4095, 4095),
        (1, 333, 777, 555),
    ],
}
TOLERANCE = 1e-3


def speedup(batch, m, n, k):
    a, b = (torch.randn(batch, *sides, device=DEVICE, dtype=torch.float16) for sides in ((m, k), (k, n)))
    ours, theirs = (a.new_full((batch, m, n), torch.nan) for _ in range(2))
    graph = sg.pygraph(io_data_type=torch.float16, compute_data_type=torch.float32)
    pack = {graph.tensor_like(x): x for x in (a, b)}
    pack[graph.matmul(*pack).set_output(True)] = ours
    ms, rival = medians([runner(graph, pack), partial(torch.bmm, a, b, out=theirs)])
    wanted, label = a[-1, -1].double() @ b[-1].double(), f"{batch} of {m} × {n} × {k}"
    if not (error := (ours[-1, -1] - wanted).norm() / wanted.norm()) < TOLERANCE:
        sys.exit(f"{label}: wrong by {error:.1e}")
    print(f"{label:<28}{ms * 1e3:9.1f} µs; torch {rival * 1e3:9.1f} µs; {rival / ms:.2f}")
    return rival / ms


print(sg.describe_device())
for kind, shapes in SHAPES.items():
    speedups = [speedup(batch, *(-(-side // SHRUNK_BY) for side in sides)) for batch, *sides in shapes]
    print(f"{kind}: geomean {statistics.geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")
