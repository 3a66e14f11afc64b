"""Which forward configs are worth trying, and how long each should take. The rules come from timings on an H200."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div, round_up
from sdpa_graph.engines.blocks import keeps_long_runs
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.consumer import qk_steps, spare_registers, tile_registers
from sdpa_graph.engines.hopper.forward_config import (
    MAX_SHORT_CARRY_KEYS,
    MAX_SPLITS,
    ForwardConfig,
    has_like_items,
    overflow_bytes,
    shared_memory,
)
from sdpa_graph.engines.hopper.maps import can_stage_bias
from sdpa_graph.engines.hopper.registers import register_split
from sdpa_graph.engines.hopper.shared import WARPGROUP_ROWS
from sdpa_graph.engines.tile_lists import heads_share_lists
from sdpa_graph.problems.attention import Attention, Forward
from sdpa_graph.problems.dtypes import ITEMSIZE
from sdpa_graph.problems.options import MASK_BLOCK

# For 128 x 128 scores: the products' time for each byte of a K row and a V row, and the softmax's by warpgroups, which
# hide each other's latencies. The two overlap only in part.
_PRODUCT_US_PER_BYTE = 0.00247
_SOFTMAX_US = {1: 1.56, 2: 0.97, 3: 0.77, 4: 0.79}
_ITEM_US_PER_ELEMENT = 5.2e-5  # of the item's Q and O; a lone warpgroup takes as long as two
# K and V that a block keeps in flight while decoding. Less starves it, and more makes memory slower.
_DECODE_BYTES = 64 << 10
_MOST_OVERFLOW_BYTES = 72 << 10  # of an FP8 carry, which then passes through L2; measured at head dim 256 on an H100
# Of the main loop's time, what is left if an FP8 V comes transposed. That saves more where heads are wider than 128,
# since the producer cannot then keep up.
_TRANSPOSED_SHARE, _WIDE_TRANSPOSED_SHARE = 0.92, 0.82
# Splitting a tail, as fitted on an H100: a round that leaves multiprocessors idle is a little faster than a full one,
# and the merge takes a launch and a trip through the workspace for each byte of the partial results.
_LAST_ROUND_SHARE, _TAIL_US, _TAIL_US_PER_BYTE = 0.92, 6.0, 5e-7
_MOST_TAIL_BYTES = 32 << 20
_NARROW_ROW_BYTES = 384  # of K and V together; up to here the exponentials, not the products, set the pace
_CLAIMING_SHARE = 0.995  # of an even batch's time, with the launch that clears the counter, where claims are offered
_DEFAULT = ForwardConfig()
_UNEVEN_SPLIT_KEYS = 2048  # the fewest that are worth an item of their own


def _row_bytes(features: Features) -> int:
    return (round_up(features.dim_qk, 16) + features.dim_v) * ITEMSIZE[features.element]


def _takes_turns(features: Features, warpgroups: int) -> bool:
    """Turns cost more than they bring where products are brief, or where warpgroups could run ahead of a diagonal."""
    return not features.right_bound if warpgroups == 4 else not features.fp8


def _early_starts(features: Features, config: ForwardConfig) -> tuple[int, ...]:
    """The values of `early` that pay, the best last."""
    if config.warpgroups > 2 or features.dim_v > 128 or not features.plain_scores:
        return ()
    if (row_bytes := _row_bytes(features)) >= 384:  # P V is long next to the softmax, but does not hide all of it
        return 8, 16
    # Around head dim 64, only a few exponentials fit under P V. They save up to 5% on a mask's runs of whole tiles.
    has_listed_runs = features.sparse and config.has_plain_loop(features)
    return (6,) if has_listed_runs and 192 <= row_bytes <= 256 else ()


@functools.lru_cache(maxsize=1024)
def _tiling(features: Features, base: ForwardConfig, decodes: bool, budget: int) -> ForwardConfig | None:
    """`base` with the widest key tile that fits, then whatever else is wanted and still does."""
    warpgroups, staged_bias = base.warpgroups, base.bias_stages > 0

    def fits(c: ForwardConfig) -> bool:
        needed = tile_registers(features, c.keys, c.held, c.early) + spare_registers(features, staged_bias)
        registers = register_split(warpgroups, c.lean)["consumer_registers"]
        has_room = shared_memory(c, features).size <= budget and overflow_bytes(c, features) <= _MOST_OVERFLOW_BYTES
        return needed <= registers and has_room

    wide, row_bytes = features.dim_v > 128, _row_bytes(features)
    widths = {3: (128, 96), 4: (64,)}.get(warpgroups, (128, 96, 64, 32))
    if features.sparse:  # a tile must lie inside one block
        widths = tuple(n for n in widths if n != 96)
    if decodes:
        in_flight = _DECODE_BYTES * (1.5 if features.paged_k else 1)  # a tile of pages takes longer to start
        widths = tuple(n for n in widths if n <= 64 or 2 * n * row_bytes <= in_flight)
    wants_registers = wide and warpgroups == 2
    # The warps that transpose a wide FP8 V fall behind unless they keep theirs, so then only half of Q is held.
    feeds_producer = wants_registers and features.fp8 and features.plain_scores and not base.transposed_v
    base = replace(base, pingpong=_takes_turns(features, warpgroups), lean=wants_registers and not feeds_producer)
    if not (config := next(filter(fits, (replace(base, keys=keys) for keys in widths)), None)):
        return base.but(keys=widths[-1]) if warpgroups == 1 else None  # it may spill, but still runs

    narrow = features.dim_qk * ITEMSIZE[features.element] <= 128
    holds = decodes or features.score_mod or (narrow and config.keys != 96) or (features.fp8 and config.keys <= 64)
    # Two warpgroups get dense, narrow heads only in small problems, whose first tiles deep rings would hold up.
    small = warpgroups == 2 and features.dim_qk + features.dim_v <= 128 and features.plain_scores
    shallow = decodes or (small and not (features.right_bound or features.sparse))
    deeper = () if shallow else (3, 4) if config.keys > 64 else (3, 4, 6, 8)
    wishes = (
        *({"early": min(n, config.keys // 4)} for n in _early_starts(features, config) if not decodes),
        {"held": qk_steps(features) * holds // (1 + feeds_producer)},
        {"bias_stages": 2 * staged_bias},
        {"q_stages": 1 if features.fp8 else 2},
        *({"stages": n} for n in deeper),
    )
    for wish in wishes:
        better = config.but(**wish)
        wasted = better.held and better.q_stages > 1  # a held Q frees its buffer at once
        if fits(better) and overflow_bytes(better, features) <= overflow_bytes(config, features) and not wasted:
            config = better
    return config


def _claims_items(problem: Forward, c: ForwardConfig, decodes: bool, workers: int) -> bool:
    """Whether blocks should claim items from a counter. The rules for even batches come from timings on an H100."""
    a, rounds = problem.attention, c.items(problem.attention) / workers
    if a.lengths or a.is_sparse:
        return rounds > (2 if decodes or a.is_sparse else 8)
    # Under a causal mask, pairs of a long and a short item all take the same time only if products set the pace.
    return rounds > 6 and a.band.right is not None and (problem.fp8 is not None or c.warpgroups > 2)


def _waits_for_memory(a: Attention, target: Target) -> bool:
    """Whether it is causal, and so short that its tensors take over twice as long to stream as its products to run."""
    if a.band.right is None or a.band.left is not None or a.seq_q != a.seq_kv or a.lengths or a.is_sparse:
        return False
    flops = a.batch * a.heads * a.seq_q * a.seq_kv * (a.dim_qk + a.dim_v)
    products = flops / (cost.FLOPS_PER_CYCLE * cost.CYCLES_PER_US * target.multiprocessors)
    return not cost.fits_l2(target, traffic(a)) and cost.streaming_us(target, traffic(a)) > 2 * products


def _tail_bytes(a: Attention, c: ForwardConfig, workers: int) -> int:
    """Of the tail's partial results, in fp32."""
    return c.tail_items(a, workers) * c.tail_splits * c.warpgroups * WARPGROUP_ROWS * a.dim_v * 4


def _with_tail(problem: Forward, config: ForwardConfig, target: Target) -> ForwardConfig | None:
    """The config with its tail split in the best way, if any way pays."""
    a, workers = problem.attention, target.multiprocessors
    # Narrow heads have so many tilings already that their models could not afford more kernels.
    is_narrow = _row_bytes(features_of(problem)) <= _NARROW_ROW_BYTES and (problem.fp8 is None or a.dim_v <= 64)
    if is_narrow or config.warpgroups == 1 or not has_like_items(a) or config.items(a) % workers == 0:
        return None
    tails = (config.but(tail_splits=n) for n in (2, 3, 4, 5, 7) if n * config.keys <= a.seq_kv)
    small = (c for c in tails if _tail_bytes(a, c, workers) <= _MOST_TAIL_BYTES)
    best = min((config, *small), key=lambda c: estimate_us(problem, c, target))
    return None if best is config else best


def _schedules(problem: Forward, config: ForwardConfig, decodes: bool, target: Target) -> Iterator[ForwardConfig]:
    """The ways to deal a tiling's items to the blocks."""
    a, items, workers = problem.attention, config.items(problem.attention), target.multiprocessors
    uneven = a.lengths is not None or a.is_sparse
    if decodes and uneven and a.batch > 1 and a.seq_kv >= 2 * _UNEVEN_SPLIT_KEYS and items < 2 * workers:
        # One long sequence would leave most blocks idle, which the estimate cannot know.
        splits = min(max(min(4 * workers // items, a.seq_kv // _UNEVEN_SPLIT_KEYS), workers // items), MAX_SPLITS)
        if config.warpgroups == 1:
            yield config.but(splits=splits, dynamic=items * splits > workers)
        return
    claims = _claims_items(problem, config, decodes, workers)
    yield config.but(dynamic=claims)
    if claims and not uneven:
        yield config  # for a caller who gives no workspace
    if tail := _with_tail(problem, config, target):
        yield tail
    splits = min(workers // items, ceil_div(a.seq_kv, config.keys), MAX_SPLITS)
    if config.warpgroups == 1 and splits > 1:
        yield config.but(splits=splits)


def _bases(a: Attention, features: Features, staged_bias: bool, warpgroups: int) -> Iterator[ForwardConfig]:
    """The choices that come before a tiling's. In FP8, a whole carry does not fit beside the tiles of wide heads."""
    short_carry = features.fp8 and warpgroups > 1 and a.dim_v > 128 and a.seq_kv <= MAX_SHORT_CARRY_KEYS
    base = _DEFAULT.but(warpgroups=warpgroups, bias_stages=int(staged_bias), short_carry=short_carry)
    yield base
    if features.fp8 and warpgroups > 1 and a.dim_v > 64 and not (a.lengths or a.is_sparse):
        yield base.but(transposed_v=True)


def configs(problem: Forward, target: Target) -> Iterator[ForwardConfig]:
    a, features = problem.attention, features_of(problem)
    assert target.arch is not None
    packs = not a.is_sparse or (heads_share_lists(a) and a.seq_q < MASK_BLOCK)  # more strips only lengthen the lists
    widest = a.group_divisor(WARPGROUP_ROWS) if packs else 1
    staged = can_stage_bias(a) and not features.fp8 and a.seq_q > WARPGROUP_ROWS // 4
    decodes = a.seq_q * widest <= WARPGROUP_ROWS and a.seq_kv >= 512
    more: tuple[int, ...] = (4, 3) if _row_bytes(features) <= _NARROW_ROW_BYTES and features.plain_scores else ()
    if a.is_sparse and not keeps_long_runs(a.visibility.mask_mod):
        more = ()  # a taller item visits more tiles that only some of its rows see; measured on an H200
    for base in (base for n in (*more, 2, 1) for base in _bases(a, features, staged, n)):
        warpgroups = base.warpgroups
        config = _tiling(features, base, decodes and warpgroups == 1, target.arch.shared_bytes)
        if not config:
            continue
        if warpgroups == 2 and config.keys == 128 and config.early and not more and _waits_for_memory(a, target):
            config = config.but(keys=64, stages=3, pingpong=False)  # with fewer bytes in flight, memory is 2% faster
        # Bias tiles and paired dropout draws both want a row for each token.
        pack = 1 if staged or (features.random_dropout and warpgroups > 1) else widest
        if a.seq_q * pack > (1 if a.is_sparse else warpgroups) * WARPGROUP_ROWS:
            pack = math.gcd(pack, WARPGROUP_ROWS)  # with several items, it pays to leave no rows over
        yield from _schedules(problem, config.but(pack=pack), decodes, target)


def traffic(a: Attention) -> int:
    """The bytes of Q, K, V and O."""
    return a.batch * (a.heads * a.seq_q + a.k.dim[1] * a.seq_kv) * (a.dim_qk + a.dim_v) * a.q.itemsize


def estimate_us(problem: Forward, c: ForwardConfig, target: Target) -> float:
    a, features = problem.attention, features_of(problem)
    rows, row_bytes = c.warpgroups * WARPGROUP_ROWS, _row_bytes(features)
    softmax = _SOFTMAX_US[c.warpgroups] * (1 + 0.07 * (c.warpgroups == 3 and c.keys < 128))
    softmax *= 1.055 if c.warpgroups == 4 and not c.pingpong else 1
    step = math.hypot(row_bytes * _PRODUCT_US_PER_BYTE, softmax) * rows * c.keys / 128**2
    # Warpgroups that skip their last tiles save half of the diagonal's block, or a third if they wait for turns.
    skipped = c.skips(features) * max(c.item_queries - c.keys, 0) / c.keys / (3 if c.pingpong else 2)
    seen = cost.keys_of_sampled_tiles(a, c.item_queries)
    steps = [max(ceil_div(ceil_div(keys, c.keys), c.splits) - skipped, 1) for keys in seen]
    opening = max(rows, 2 * WARPGROUP_ROWS) * (a.dim_qk + a.dim_v) * _ITEM_US_PER_ELEMENT
    busy = cost.makespan([n * step + opening for n in steps], c.items(a), target.multiprocessors)
    if tail := c.tail_items(a, target.multiprocessors):
        whole, split = steps[0] * step + opening, steps[0] / c.tail_splits * step + opening
        busy += ceil_div(tail * c.tail_splits, target.multiprocessors) * split - _LAST_ROUND_SHARE * whole
        busy += _TAIL_US + _tail_bytes(a, c, target.multiprocessors) * _TAIL_US_PER_BYTE
    launches = cost.LAUNCH_US + cost.OVERLAPPED_LAUNCH_US * ((c.splits > 1) + c.transposed_v)
    if c.dynamic and (a.lengths or a.is_sparse):
        launches += cost.OVERLAPPED_LAUNCH_US
    elif c.dynamic:
        busy *= _CLAIMING_SHARE
    if c.transposed_v:
        busy *= _WIDE_TRANSPOSED_SHARE if a.dim_v > 128 else _TRANSPOSED_SHARE
        launches += cost.tile_traffic_us(target, 2 * a.batch * a.v.dim[1] * a.seq_kv * a.dim_v)
    partials = a.batch * a.heads * a.seq_q * a.dim_v * 8 * c.splits * (c.splits > 1)  # in fp32, written and read
    memory = cost.tile_traffic_us(target, traffic(a))
    return launches + cost.smooth_max(busy, memory) + cost.tile_traffic_us(target, partials)
