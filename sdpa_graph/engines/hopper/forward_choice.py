"""Which forward configs are worth trying, and how long each should take."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div, round_up
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.forward_config import MAX_SPLITS, ForwardConfig, qk_steps, shared_memory, tile_registers
from sdpa_graph.engines.hopper.maps import can_stage_bias
from sdpa_graph.engines.hopper.shared import WARPGROUP_ROWS, register_split
from sdpa_graph.problems.attention import Forward


def _spare_registers(features: Features, staged_bias: bool) -> int:
    """What a consumer needs besides its tiles, as read from ptxas's spill reports."""
    reads_memory = (features.bias and not staged_bias) or features.mask_dropout or features.score_mod
    return 36 + 24 * features.random_dropout + 40 * reads_memory + 12 * staged_bias


@functools.lru_cache(maxsize=1024)
def _tiling(features: Features, warpgroups: int, staged_bias: bool, budget: int) -> ForwardConfig:
    """The widest key tile that fits, then as much of Q in registers and as many stages as still do."""

    def fits(c: ForwardConfig) -> bool:
        registers = register_split(c.warpgroups, c.lean)["consumer_registers"]
        needed = tile_registers(c, features) + _spare_registers(features, staged_bias)
        return needed <= registers and shared_memory(c, features).size <= budget

    base = ForwardConfig(warpgroups=warpgroups, bias_stages=int(staged_bias))
    widths = (128, 64) if features.fp8 else (128, 64, 32) if features.block_mask else (128, 96, 80, 64, 48, 32)
    config = next(filter(fits, (replace(base, keys=keys) for keys in widths)), replace(base, keys=widths[-1]))
    wishes = (
        {"held": qk_steps(features)},
        {"bias_stages": 2 * staged_bias},
        {"q_stages": 2},
        {"stages": 3},
        {"stages": 4},
    )
    for wish in wishes:
        if not ("q_stages" in wish and config.held) and fits(better := replace(config, **wish)):  # type: ignore[arg-type]
            config = better
    return config


def configs(problem: Forward, target: Target) -> Iterator[ForwardConfig]:
    a, features = problem.attention, features_of(problem)
    assert target.arch is not None
    group = 1 if a.block_mask else math.gcd(a.k_group, a.v_group)
    widest = max(n for n in range(1, min(group, WARPGROUP_ROWS) + 1) if group % n == 0)
    staged = can_stage_bias(a) and not features.fp8 and a.seq_q > WARPGROUP_ROWS // 4
    for warpgroups in (2, 1):
        # Bias tiles and paired dropout draws both want a row for each token.
        pack = 1 if staged or (features.random_dropout and warpgroups == 2) else widest
        pack = math.gcd(pack, WARPGROUP_ROWS) if a.seq_q * pack > warpgroups * WARPGROUP_ROWS else pack
        config = replace(_tiling(features, warpgroups, staged, target.arch.shared_bytes), pack=pack)
        items = config.items(a)
        yield replace(config, dynamic=(features.lengths or features.block_mask) and items > 8 * target.multiprocessors)
        splits = min(target.multiprocessors // items, ceil_div(a.seq_kv, config.keys), MAX_SPLITS)
        if warpgroups == 1 and splits > 1:
            yield replace(config, splits=splits)


def estimate_us(problem: Forward, c: ForwardConfig, target: Target) -> float:
    a = problem.attention
    scores, width = c.warpgroups * WARPGROUP_ROWS * c.keys, round_up(a.dim_qk, 16) + a.dim_v
    products, exps = scores * width * a.q.itemsize / cost.FLOPS_PER_CYCLE, scores / cost.EXPS_PER_CYCLE
    loads = c.keys * width * a.q.itemsize / cost.BLOCK_BYTES_PER_CYCLE
    step = max(max(products, exps) + min(products, exps) * (0.4 if c.warpgroups > 1 else 1), loads)
    seen = (cost.keys_seen(a, query, c.item_queries) for query in cost.sampled_tiles(a.seq_q, c.item_queries))
    items = [(max(ceil_div(ceil_div(keys, c.keys), c.splits), 1) + 0.3) * step for keys in seen]
    cycles = cost.makespan(items, c.items(a), target.multiprocessors // c.cluster)
    traffic = a.batch * width * a.q.itemsize * (a.heads * a.seq_q + a.k.dim[1] * a.seq_kv)
    launches = cost.LAUNCH_US + cost.OVERLAPPED_LAUNCH_US * ((c.splits > 1) + c.dynamic)
    return launches + math.hypot(cycles / cost.CYCLES_PER_US, traffic / cost.MEMORY_BYTES_PER_US / 2)
