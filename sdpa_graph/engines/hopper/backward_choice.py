"""Which backward configs are worth trying, and how long each should take."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div, round_up
from sdpa_graph.engines.blocks import keeps_long_runs
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.backward_config import (
    RESIDENT,
    WARPGROUPS,
    BackwardConfig,
    passes_of,
    shared_memory,
    stream_unit,
    why_not_config,
)
from sdpa_graph.engines.hopper.maps import can_stage_bias
from sdpa_graph.engines.hopper.registers import register_split
from sdpa_graph.problems.attention import Attention, Backward


@functools.lru_cache(maxsize=1024)
def _tiling(features: Features, passes: int, staged_bias: bool, budget: int) -> BackwardConfig | None:
    """The longest streamed tiles that fit."""
    is_busy = cost.is_busy(features)

    def fits(c: BackwardConfig) -> bool:
        registers = register_split(WARPGROUPS, c.lean)["consumer_registers"]
        return all(
            p.tile_registers(features) + (44 if passes == 1 or is_busy else 32) + 32 * (p.stream > 64 and is_busy)
            <= registers
            and shared_memory(c, p, features, budget).size <= budget
            for p in passes_of(c, features)
        )

    streams: tuple[int, ...] = (128, 64) if passes == 1 else (128, 64, 32) if features.sparse else (128, 64, 48, 32)
    if passes == 1 and features.fp8 and features.dim_qk > 32:
        streams = (64,)  # at 128 the widened tiles leave dO one stage
    configs = (
        BackwardConfig(passes, stream, staged_bias=staged, pingpong=passes < 3 or features.fp8)
        for stream in streams
        if stream % stream_unit(features) == 0
        for staged in dict.fromkeys((staged_bias, False))
    )
    config = next(filter(fits, configs), None)
    if config and passes == 1 and config.stream == 64 and features.lengths and not is_busy and not features.fp8:
        return replace(config, lean=False)  # else the loading warp spills, and the consumers can spare the registers
    if config and passes > 1 and config.stream < 64 and fits(longer := replace(config, dq_stream=64)):
        return longer
    return config


def _holds_keys(a: Attention, features: Features) -> bool:
    """Whether a sparse pass keeps a step of K in registers, which saves 1% in long items and costs as much in short."""
    is_plain = not (cost.is_busy(features) or features.lengths or features.fp8)
    return is_plain and a.dim_qk == a.dim_v == 128 and keeps_long_runs(a.visibility.mask_mod)


def configs(problem: Backward, target: Target) -> Iterator[BackwardConfig]:
    """Each new kernel costs its user seconds, so a model is offered only the few that can pay for its shapes."""
    a, features = problem.attention, features_of(problem)
    assert target.arch is not None
    tilings = (_tiling(features, passes, can_stage_bias(a), target.arch.shared_bytes) for passes in (1, 2, 3))
    legal = [c for c in tilings if c and not why_not_config(problem, c.but(ordered=problem.deterministic), target)]
    if not legal:
        return
    config, group, few_keys = legal[0], a.shared_group, a.seq_q >= 4 * a.seq_kv
    if config.passes == 1:
        if a.is_sparse:
            config = config.but(ordered=False, held_for_scores=int(_holds_keys(a, features)))
        elif group == 1:
            yield config.but(ordered=False)
        if config.ordered and not problem.deterministic:
            yield config
            config = config.but(loose=True)
        if not few_keys:
            yield from (c for c in legal if c.passes == 2)
    yield config

    # With few key tiles, their heads and then their queries are divided among more items.
    wanted = 2 * target.multiprocessors // (a.batch * a.heads // group * ceil_div(a.seq_kv, RESIDENT))
    head_parts = a.group_divisor(wanted)
    token_parts = min(wanted // head_parts // 2, a.seq_q // (4 * config.stream), 128) if few_keys or group > 1 else 1
    if head_parts * max(token_parts, 1) > 1:
        yield config.but(head_parts=head_parts, token_parts=max(token_parts, 1))


def estimate_us(problem: Backward, c: BackwardConfig, target: Target) -> float:
    a, features, workers = problem.attention, features_of(problem), target.multiprocessors
    dim_qk, rows, spans, blocks = round_up(a.dim_qk, 16), a.batch * a.heads * a.seq_q, [], 0
    every = passes_of(c, features)
    for one in every:
        width = dim_qk * (1 + one.needs_ds + one.fused_dq) + a.dim_v * (one.needs_ds + one.value_gradient)
        scores = RESIDENT * one.stream
        step = scores * (2.5 * max(0.8 + 12 / one.stream, 1) * width / cost.FLOPS_PER_CYCLE + 0.5 / cost.EXPS_PER_CYCLE)
        heads, parts = (c.heads_per_item(a), c.token_parts) if one.owns_keys else (1, 1)
        if one.ordered:  # waiting for turns, which several heads to an item mostly hide
            loose = 1.06 if one.stream > 64 and a.band.right is not None else 1.02
            step *= (loose if heads == 1 else 1.01) if c.loose else (1.07 if heads == 1 else 1.02)
        resident, met = (a.seq_kv, cost.queries_seeing) if one.owns_keys else (a.seq_q, cost.keys_seen)
        tiles = [
            ceil_div(met(a, token, RESIDENT), one.stream * parts) for token in cost.sampled_tiles(resident, RESIDENT)
        ]
        columns = a.batch * a.heads // heads * parts
        items = columns * ceil_div(resident, RESIDENT)
        span = cost.makespan([(n * heads + 1) * step for n in tiles], items, workers)
        if one.ordered:  # the first round's items start one after another
            chain = min(ceil_div(resident, RESIDENT), ceil_div(workers, columns), 3 if c.loose else workers)
            span += 1.5 * step * (chain - 1)
            if heads == 1 and chain > 1 and a.band.right is None:
                # The list ends with the last key tiles, whose steps also convert dQ. Fitted on an H200.
                span += 0.3 * step * min(tiles[-1], 32)
        spans.append(span)
        blocks += items
    cycles = max(spans) if blocks <= workers else sum(spans)  # passes run side by side where there is room

    traffic, extra_launches = rows * a.dim_v * 4, len(every)
    if every[0].fused_dq and not c.ordered:
        traffic, extra_launches = traffic + rows * a.dim_qk * 10, 2
    if c.has_parts(a):
        traffic += a.batch * a.heads // c.heads_per_item(a) * c.token_parts * a.seq_kv * (a.dim_qk + a.dim_v) * 8
        extra_launches += 2
    launches = cost.LAUNCH_US + cost.OVERLAPPED_LAUNCH_US * extra_launches
    return launches + cycles / cost.CYCLES_PER_US + cost.tile_traffic_us(target, traffic)
