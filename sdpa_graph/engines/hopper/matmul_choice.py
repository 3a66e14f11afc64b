"""Which matmul configs are worth trying, and how long each should take."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.matmul_config import DEPTH, MatmulConfig, most_splits, takes_panels
from sdpa_graph.engines.hopper.matmul_passes import passes_of
from sdpa_graph.engines.hopper.shared import PANEL_BYTES, WARPGROUP_ROWS
from sdpa_graph.problems.matmul import Matmul

_TILINGS = (
    MatmulConfig(2, 128, 256, 4, 2, cluster=2, deferred=True),
    MatmulConfig(2, 128, 192, 4, 2, cluster=2, deferred=True),
    MatmulConfig(2, 128, 128, 6, 2, deferred=True),
    MatmulConfig(1, 64, 128, 8, 2),
    MatmulConfig(2, 128, 64, 8, 1),
    MatmulConfig(1, 64, 64, 8, 1),
    MatmulConfig(1, 32, 64, 8, 1),
    MatmulConfig(1, 16, 64, 8, 1),
)


def configs(problem: Matmul, target: Target) -> Iterator[MatmulConfig]:
    panels, most = takes_panels(problem), min(most_splits(problem), problem.a.dim[-1] // (8 * DEPTH))
    for tiling in _TILINGS:
        by_threads = replace(tiling, outboxes=0, deferred=False)
        yield tiling if panels else by_threads
        if (splits := min(target.multiprocessors // (tiling.items(problem) * tiling.cluster), most)) > 1:
            yield replace(by_threads, splits=splits)


def estimate_us(problem: Matmul, c: MatmulConfig, target: Target) -> float:
    product = passes_of(problem, c.splits).product
    products = 2 * max(c.rows, WARPGROUP_ROWS) * c.columns * DEPTH / cost.FLOPS_PER_CYCLE
    loads = (c.rows + c.columns) * PANEL_BYTES / 52
    rounds = ceil_div(c.items(product), target.multiprocessors // c.cluster)
    cycles = rounds * (c.tile_stages(product) + 1) * max(products, loads)
    traffic = sum(math.prod(x.dim) * x.itemsize for x in (product.a, product.b, product.c))
    launches = cost.LAUNCH_US * (1 + (c.splits > 1))
    return launches + math.hypot(cycles / cost.CYCLES_PER_US, traffic / cost.MEMORY_BYTES_PER_US)
