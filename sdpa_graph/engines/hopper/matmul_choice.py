"""Which matmul configs are worth trying, and how long each should take."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.matmul_config import DEPTH, MatmulConfig, takes_panels
from sdpa_graph.problems.matmul import Matmul

_TILINGS = (
    MatmulConfig(2, 128, 256, 4, 2, cluster=2, deferred=True),
    MatmulConfig(2, 128, 128, 6, 2, deferred=True),
    MatmulConfig(1, 64, 128, 8, 2),
    MatmulConfig(1, 64, 64, 8, 1),
)


def configs(problem: Matmul, target: Target) -> Iterator[MatmulConfig]:
    for config in _TILINGS:
        yield config if takes_panels(problem) else replace(config, outboxes=0, deferred=False)


def estimate_us(problem: Matmul, c: MatmulConfig, target: Target) -> float:
    products = 2 * c.rows * c.columns * DEPTH / cost.FLOPS_PER_CYCLE
    loads = 2 * (c.rows + c.columns) * DEPTH / 56
    rounds = ceil_div(c.items(problem), target.multiprocessors // c.cluster)
    cycles = rounds * (ceil_div(problem.a.dim[-1], DEPTH) + 1) * max(products, loads)
    traffic = sum(math.prod(x.dim) * x.itemsize for x in (problem.a, problem.b, problem.c))
    return cost.LAUNCH_US + math.hypot(cycles / cost.CYCLES_PER_US, traffic / cost.MEMORY_BYTES_PER_US)
