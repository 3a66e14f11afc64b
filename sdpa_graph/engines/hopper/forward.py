"""The forward family: from a config to its kernel and launches."""

import functools
from collections.abc import Iterable

from sdpa_graph.backends.device import Target
from sdpa_graph.backends.launch import Kernel, Launch
from sdpa_graph.engines import passes
from sdpa_graph.engines.abilities import Ability
from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.divisor import divisor
from sdpa_graph.engines.family import Family, Program
from sdpa_graph.engines.features import AttentionArgs, Features, attention_args, features_of
from sdpa_graph.engines.hopper import cost, forward_choice
from sdpa_graph.engines.hopper.consumer import ForwardOutputs, consumer_constants, forward_outputs
from sdpa_graph.engines.hopper.forward_config import (
    ForwardConfig,
    overflow_bytes,
    shared_memory,
    transposing_shared_memory,
    why_not_config,
)
from sdpa_graph.engines.hopper.maps import MappedArg, mapped_bias, mapped_keys, mapped_rows, why_not_attention
from sdpa_graph.engines.hopper.registers import register_split
from sdpa_graph.engines.hopper.schedule import ScheduleArg, sorted_rounds
from sdpa_graph.engines.hopper.shared import PANEL_BYTES, WARPGROUP_THREADS
from sdpa_graph.engines.hopper.wgmma import wgmma_source
from sdpa_graph.engines.params import I32, Address, Map, Ptr, Struct
from sdpa_graph.engines.source import assemble, constants
from sdpa_graph.engines.tensor_args import live_strides
from sdpa_graph.engines.tile_lists import TileLists
from sdpa_graph.problems.attention import Attention, Forward
from sdpa_graph.problems.dtypes import FP8, SIXTEEN_BIT, DataType


class ForwardParams(Struct):
    q: MappedArg
    k: MappedArg
    v: MappedArg
    bias: Map
    outputs: ForwardOutputs
    schedule: ScheduleArg
    tail: passes.TailArg | None
    transposed_v: Ptr
    fits_l2: I32  # if so, K and V displace each other there, not data that must first be written back
    attention: AttentionArgs


@functools.lru_cache(maxsize=512)
def _kernels(config: ForwardConfig, features: Features, output: DataType, exact_max: bool) -> tuple[Kernel, ...]:
    """The main kernel, and the one that transposes V if it needs that."""
    shared = shared_memory(config, features)
    skips = config.skips(features)
    cfg = consumer_constants(
        features,
        **vars(config) | {"dynamic": True},  # it claims items if it is given a counter
        **register_split(config.warpgroups, config.lean),
        output=output,
        staged_bias=features.bias_element if config.bias_stages else features.element,
        split=config.splits > 1,
        tail=config.tail_splits > 1,
        exact_max=exact_max,
        skips=skips,
        plain_loop=config.has_plain_loop(features),
        tight_loop=features.fp8 or features.sparse,
        swaps_slots=skips and not config.pingpong,
        paired=features.right_bound and not (features.lengths or features.sparse),
        items_wait=False,
        follows_clear=True,
    )
    common = features.source() + constants("Cfg", cfg)
    definitions = common + shared.source() + wgmma_source(features.element, (config.keys, features.dim_v))
    threads = (config.warpgroups + 1) * WARPGROUP_THREADS
    main = assemble(config.name, "hopper/forward.h", ForwardParams, definitions, threads, shared.size)
    if not config.transposed_v:
        return (main,)
    tiles = transposing_shared_memory(config, features)
    name, definitions = "hopper_transpose_v", common + tiles.source()
    return main, assemble(name, "hopper/transposed_v.h", ForwardParams, definitions, WARPGROUP_THREADS, tiles.size)


def _needs_exact_max(problem: Forward) -> bool:
    """Whether the kernel must track each row's true maximum, which in FP8 costs up to 5% of its time.

    FP8 needs it only for Amax_S, the largest probability. Without it, each row reports one that may be too low. That
    does no harm if a first query sees a single key, since its probability is then exactly 1.
    """
    a, features = problem.attention, features_of(problem)
    if not features.exact_max or problem.score_max or problem.score_sum_exp:
        return features.exact_max
    starts_on_diagonal = a.band.right == 0 and (not a.band.bottom_right or (a.seq_q == a.seq_kv and not a.lengths))
    keeps_first_key = features.plain_scores and not (features.sparse or features.left_pad_kv or features.sink)
    return passes.row_outputs(problem).amax_s is not None and not (starts_on_diagonal and keeps_first_key)


def _has_short_columns(a: Attention, columns: int, tiles: int, target: Target, workers: int) -> bool:
    """Whether all of a causal column's items should start together, and not in pairs.

    Pairs read a column's K and V in two rounds, which L2 does not span. That matters where memory sets the pace: up to
    1,024 keys on an H100, and 512 on an H200. Dealing back and forth still pairs each long item with a short one, if
    two rounds hold whole columns.
    """
    if a.band.right is None or a.lengths or a.is_sparse:
        return False
    most_keys = 1024 if cost.has_slow_memory(target) and a.q.itemsize == 2 else 512
    is_balanced = 2 * workers % tiles == 0 and a.batch * columns * tiles >= 4 * workers
    return a.seq_kv <= most_keys and tiles <= 8 and is_balanced


def _schedule(
    a: Attention, config: ForwardConfig, target: Target, workers: int, counter: Address | None
) -> ScheduleArg:
    columns, tiles = a.heads // config.pack * config.splits, ceil_div(a.seq_q, config.item_queries)
    shares_bias = a.bias is not None and a.bias.dim[2] > 1 and live_strides(a.bias)[0] == 0 < live_strides(a.bias)[1]
    if a.band.right is None and not a.is_sparse:
        group = last_group = 1  # items are alike, so a column's go together
    else:
        column_bytes = a.seq_kv * (a.dim_qk + a.dim_v) * a.q.itemsize * config.pack // a.k_group
        group, last_group = max(cost.l2_group_bytes(target) // max(column_bytes, 1), 1), ceil_div(2 * workers, tiles)
        group = min(group, last_group)
        last_group = group if a.is_sparse and not a.lengths else last_group  # the device knows better
    short_columns = not config.dynamic and _has_short_columns(a, columns, tiles, target, workers)
    return ScheduleArg(
        counter=counter,
        columns=columns,
        group=1 if short_columns else group,
        last_group=last_group,
        sorted_rounds=sorted_rounds(a.batch * columns, tiles, workers),
        breaks_pairs=config.dynamic,
        tier=tiles if short_columns else 0,
        batch_first=shares_bias and config.tail_splits == 1,  # kernels/common/tail.h knows one order
    )


def _tail(a: Attention, config: ForwardConfig, target: Target) -> passes.TailArg | None:
    items = config.items(a) % target.multiprocessors
    if config.tail_splits == 1 or not items:
        return None
    return passes.TailArg(
        first_item=config.items(a) - items,
        items=items,
        splits=divisor(config.tail_splits),
        rows=divisor(config.item_queries * config.pack),
        item_queries=config.item_queries,
        pack=divisor(config.pack),
        packs=divisor(a.heads // config.pack),
        tiles=divisor(ceil_div(a.seq_q, config.item_queries)),
    )


class ForwardFamily(Family[Forward, ForwardConfig]):
    problem_type, config_type = Forward, ForwardConfig
    abilities = frozenset({Ability.HEAD_DESCALES, Ability.SPARSE})

    def why_not(self, problem: Forward, target: Target) -> str | None:
        dtype = problem.attention.q.dtype
        if dtype not in SIXTEEN_BIT | FP8:
            return f"wgmma has no exact {dtype.name} product"
        return why_not_attention(problem, target)

    def configs(self, problem: Forward, target: Target) -> Iterable[ForwardConfig]:
        return forward_choice.configs(problem, target)

    def why_not_config(self, problem: Forward, config: ForwardConfig, target: Target) -> str | None:
        return why_not_config(problem, config, target)

    def estimate_us(self, problem: Forward, config: ForwardConfig, target: Target) -> float:
        return forward_choice.estimate_us(problem, config, target)

    def program(self, problem: Forward, config: ForwardConfig, target: Target) -> Program:
        a, features, args, workspace = problem.attention, features_of(problem), attention_args(problem), Arena()
        splits = passes.splits_arg(a, config.splits, workspace) if config.splits > 1 else None
        counter = passes.in_workspace(workspace.take("counter", 4)) if config.dynamic else None
        dealt = config.items(a)
        if tail := _tail(a, config, target):
            splits = passes.partial_rows(tail.items * config.tail_splits * tail.rows.value, a.dim_v, workspace)
            dealt += tail.items * (config.tail_splits - 1)
        workers = min(dealt, target.multiprocessors)
        outputs = forward_outputs(problem, splits, workers * overflow_bytes(config, features), workspace)
        v_tiles, v_copy = config.transposed_tiles(a), None
        if v_tiles:
            v_bytes = v_tiles * shared_memory(config, features).region("v").stage_bytes
            v_copy = passes.in_workspace(workspace.take("transposed v", v_bytes, PANEL_BYTES))
        lists = TileLists(a, args, target, workspace, counter)
        params = ForwardParams(
            q=mapped_rows(a.q, features.lengths, config.queries, config.pack),
            k=mapped_keys(a, a.k, features.paged_k, config.keys),
            v=mapped_keys(a, a.v, features.paged_v, config.keys),
            bias=mapped_bias(a, config.item_queries) if config.bias_stages else None,
            outputs=outputs,
            schedule=_schedule(a, config, target, workers, counter),
            tail=tail,
            transposed_v=v_copy,
            fits_l2=cost.fits_l2(target, forward_choice.traffic(a)),
            attention=lists.args(False, config.queries, config.keys, config.warpgroups, config.items(a) > workers),
        ).pack()

        cleared = None if a.is_sparse else counter, outputs.rows.amax_s, outputs.rows.amax_o
        zeroed = [(address, 4) for address in cleared if address]
        launches = ([passes.clear(zeroed)] if zeroed else []) + lists.launches
        main, *transposing = _kernels(config.compiled(), features, a.o.dtype, _needs_exact_max(problem))
        launches += [Launch(kernel, v_tiles, params, overlaps_previous=bool(launches)) for kernel in transposing]
        launches.append(Launch(main, workers, params, overlaps_previous=bool(launches)))
        if splits:
            launches.append(passes.combine_tail(problem, tail, splits) if tail else passes.combine(problem, splits))
        return Program((*launches, *passes.rng_dump(a, features, args)), workspace_bytes=workspace.size)
