"""The forward family: from a config to its kernel and launches."""

import functools
from collections.abc import Iterable

from sdpa_graph.backends.device import Target
from sdpa_graph.backends.launch import Kernel, Launch
from sdpa_graph.engines import passes
from sdpa_graph.engines.abilities import Ability
from sdpa_graph.engines.arena import Arena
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
from sdpa_graph.engines.hopper.forward_schedule import schedule_arg, tail_arg, workers_of
from sdpa_graph.engines.hopper.maps import MappedArg, mapped_bias, mapped_keys, mapped_rows, why_not_attention
from sdpa_graph.engines.hopper.registers import register_split
from sdpa_graph.engines.hopper.schedule import ScheduleArg
from sdpa_graph.engines.hopper.shared import PANEL_BYTES, WARPGROUP_THREADS
from sdpa_graph.engines.hopper.wgmma import wgmma_source
from sdpa_graph.engines.params import I32, Map, Ptr, Struct
from sdpa_graph.engines.source import assemble, constants
from sdpa_graph.engines.tile_lists import TileLists
from sdpa_graph.problems.attention import Forward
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


def _constants(config: ForwardConfig, features: Features, output: DataType, exact_max: bool) -> str:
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
    return features.source() + constants("Cfg", cfg)


@functools.lru_cache(maxsize=512)
def _kernel(config: ForwardConfig, features: Features, output: DataType, exact_max: bool) -> Kernel:
    shared, products = shared_memory(config, features), wgmma_source(features.element, (config.keys, features.dim_v))
    definitions = _constants(config, features, output, exact_max) + shared.source() + products
    threads = (config.warpgroups + 1) * WARPGROUP_THREADS
    return assemble(config.name, "hopper/forward.h", ForwardParams, definitions, threads, shared.size)


@functools.lru_cache(maxsize=64)
def _transposing_kernel(keys: int, features: Features) -> Kernel:
    """It shares the main kernel's headers, but of a config only the tile's keys matter to it."""
    config = ForwardConfig(keys=keys, transposed_v=True)
    tiles = transposing_shared_memory(config, features)
    definitions = _constants(config, features, features.element, False) + tiles.source()
    name, header = "hopper_transpose_v", "hopper/transposed_v.h"
    return assemble(name, header, ForwardParams, definitions, WARPGROUP_THREADS, tiles.size)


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
    wants_amax_s = problem.fp8 is not None and problem.fp8.amax_s is not None
    return wants_amax_s and not (starts_on_diagonal and keeps_first_key)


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
        if tail := tail_arg(a, config, target):
            splits = passes.partial_rows(tail.items * config.tail_splits * tail.rows.value, a.dim_v, workspace)
        workers = workers_of(a, config, target)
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
            schedule=schedule_arg(a, config, target, workers, counter),
            tail=tail,
            transposed_v=v_copy,
            fits_l2=cost.fits_l2(target, forward_choice.traffic(a)),
            attention=lists.args(False, config.queries, config.keys, config.warpgroups, config.items(a) > workers),
        ).pack()

        cleared = None if a.is_sparse else counter, outputs.rows.amax_s, outputs.rows.amax_o
        zeroed = [(address, 4) for address in cleared if address]
        launches = ([passes.clear(zeroed)] if zeroed else []) + lists.launches
        if v_tiles:
            transposing = _transposing_kernel(config.keys, features)
            launches.append(Launch(transposing, v_tiles, params, overlaps_previous=bool(launches)))
        main = _kernel(config.compiled(), features, a.o.dtype, _needs_exact_max(problem))
        launches.append(Launch(main, workers, params, overlaps_previous=bool(launches)))
        if splits:
            launches.append(passes.combine_tail(problem, tail, splits) if tail else passes.combine(problem, splits))
        return Program((*launches, *passes.rng_dump(a, features, args)), workspace_bytes=workspace.size)
