"""The backward family: from a config to its kernels and launches."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from sdpa_graph.backends.device import Target
from sdpa_graph.backends.launch import Kernel, Launch
from sdpa_graph.engines import passes
from sdpa_graph.engines.arena import Arena, ceil_div, round_up
from sdpa_graph.engines.family import Family, Program
from sdpa_graph.engines.features import AttentionArgs, Features, attention_args, features_of
from sdpa_graph.engines.hopper import backward_choice, cost
from sdpa_graph.engines.hopper.backward_config import (
    RESIDENT,
    WARPGROUPS,
    BackwardConfig,
    Pass,
    passes_of,
    shared_memory,
    why_not_config,
)
from sdpa_graph.engines.hopper.maps import MappedArg, mapped_bias, mapped_rows, why_not_attention
from sdpa_graph.engines.hopper.registers import register_split
from sdpa_graph.engines.hopper.schedule import ScheduleArg, sorted_rounds
from sdpa_graph.engines.hopper.shared import WARPGROUP_ROWS, WARPGROUP_THREADS
from sdpa_graph.engines.hopper.wgmma import wgmma_source
from sdpa_graph.engines.params import F32, I32, I64, Address, Map, Ptr, Struct
from sdpa_graph.engines.source import assemble, constants
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, ScalarArg, TensorArg, scalar_arg, tensor_arg
from sdpa_graph.engines.tile_lists import TileLists
from sdpa_graph.problems.attention import Attention, Backward
from sdpa_graph.problems.dtypes import FP8, SIXTEEN_BIT, DataType

# Gives the launches for the gradients of the bias and of a score_mod's tensors. The last argument is the deltas.
SideGradients = Callable[[Backward, Target, Features, TileLists, Address], list[Launch]]
_STRIP_ROWS = 16  # the unit in which kernels/hopper/dq.h keeps its sums


class Fp8GradientArg(Struct):
    scale: ScalarArg | None
    amax: Ptr


class Fp8BackwardArg(Struct):
    dq: Fp8GradientArg
    dk: Fp8GradientArg
    dv: Fp8GradientArg
    dp: Fp8GradientArg
    descale_do: ScalarArg | None
    descale_dp: ScalarArg | None


def _fp8_arg(problem: Backward) -> Fp8BackwardArg | None:
    if not (fp8 := problem.fp8):
        return None
    return Fp8BackwardArg(
        dq=Fp8GradientArg(scale=scalar_arg(fp8.scale_dq), amax=passes.amax_address(fp8.amax_dq)),
        dk=Fp8GradientArg(scale=scalar_arg(fp8.scale_dk), amax=passes.amax_address(fp8.amax_dk)),
        dv=Fp8GradientArg(scale=scalar_arg(fp8.scale_dv), amax=passes.amax_address(fp8.amax_dv)),
        dp=Fp8GradientArg(scale=scalar_arg(fp8.scale_dp), amax=passes.amax_address(fp8.amax_dp)),
        descale_do=scalar_arg(fp8.descale_do),
        descale_dp=scalar_arg(fp8.descale_dp),
    )


class BackwardParams(Struct):
    k: MappedArg
    v: MappedArg
    q: MappedArg
    d_o: MappedArg
    bias: Map
    schedule: ScheduleArg
    heads_per_item: I32
    token_parts: I32
    is_loose: I32  # as in the config
    is_first_pass: I32
    has_unwritten_queries: I32
    inverse_scale: F32  # if Features::kPositiveScale
    deltas: Ptr
    dq_sums: Ptr
    dq_strips: I64  # that `dq_sums` has room for
    dq_counters: Ptr
    dk_parts: Ptr
    dv_parts: Ptr
    dq: TensorArg | None
    dk: TensorArg | None
    dv: TensorArg | None
    attention: AttentionArgs
    fp8: Fp8BackwardArg | None


def _must_claim(one: Pass, features: Features) -> bool:
    """Whether items cannot be dealt to the blocks in advance."""
    return one.ordered or features.lengths or features.sparse


def _factor(features: Features) -> DataType:
    """The type in which dK and dV are multiplied. See kernels/hopper/backward_factors.h."""
    return DataType.HALF if features.fp8 else features.element


def _products(one: Pass, features: Features, output_gradient: DataType) -> str:
    """The instructions for S and dP, for their addends, and for the gradients."""
    element, factor = features.element, _factor(features)
    dp = (element, output_gradient) if one.owns_keys else (output_gradient, element)
    widths: dict[tuple[DataType, DataType], list[int]] = defaultdict(list)
    for types in ((element, element), dp, (DataType.BFLOAT16, DataType.BFLOAT16)):
        widths[types].append(one.stream)
    widths[factor, factor] += features.dim_qk, features.dim_v
    widths[output_gradient, element].append(one.dq_columns(features))
    return "".join(wgmma_source(left, each, right) for (left, right), each in widths.items())


@functools.lru_cache(maxsize=512)
def _kernels(
    config: BackwardConfig,
    one: Pass,
    features: Features,
    gradients: tuple[DataType, ...],
    many_heads: bool,
    parts: bool,
    budget: int,
) -> tuple[Kernel, ...]:
    """The pass's kernel, and the one that converts dQ if it needs that."""
    shared = shared_memory(config, one, features, budget)
    cfg = {
        **vars(one),
        **register_split(WARPGROUPS, config.lean),
        **dict(zip(("output_gradient", "dq", "dk", "dv"), gradients, strict=True)),
        "factor": _factor(features),
        "staged_bias": features.bias_element if config.staged_bias else features.element,
        "many_heads": many_heads,
        "parts": parts,
        "pingpong": config.pingpong,
        # Of several passes, each starts in the tail of the one before. Blocks that start early should take more items.
        "dynamic": _must_claim(one, features) or not one.fused_dq,
        "paired": features.right_bound and not _must_claim(one, features),
        "items_wait": one.ordered,
        "follows_clear": False,
    }
    common = features.source() + constants("Cfg", cfg)
    definitions = common + shared.source() + _products(one, features, gradients[0])
    threads = (WARPGROUPS + 1) * WARPGROUP_THREADS
    header = "hopper/backward_keys.h" if one.owns_keys else "hopper/backward_queries.h"
    main = assemble(f"{config.name}_{one.label}", header, BackwardParams, definitions, threads, shared.size)
    if one.ordered or not one.fused_dq:
        return (main,)
    scratch = shared.only("scratch", "writers")
    threads = WARPGROUPS * WARPGROUP_THREADS
    definitions = common + scratch.source()
    return main, assemble("hopper_dq_finish", "hopper/dq_finish.h", BackwardParams, definitions, threads, scratch.size)


def _spacing(a: Attention, config: BackwardConfig, columns: int, workers: int) -> tuple[int, int]:
    """The group and the tier for key tiles that wait for each other to add to dQ.

    Scheduling `group` columns together starts a key tile that many items after the one below it. Too soon, and it has
    to wait. Too late, and the Q, dO and sums of dQ that the two share have left L2. The constants come from timings on
    an H100.
    """
    heads, tiles = config.heads_per_item(a), ceil_div(a.seq_kv, RESIDENT)
    steps = max(heads * ceil_div(a.seq_q, config.stream) // config.token_parts, 1)  # of the longest item
    follows_closely = config.loose and (config.stream <= 64 or a.band.right is None)  # the exception is from an H200
    lag = 1.75 if follows_closely else 2.5  # in steps
    group = min(math.ceil(lag * workers / steps), workers)
    if a.band.right is None or a.band.left is not None:
        return group, 0
    # Under a causal mask, long items end so far apart that even neighbours in the list start too late, unless a tier's
    # start together. Tall tiers leave the last round uneven, so they need several rounds.
    has_long_items = steps > (0.75 if heads > 1 else 2) * workers
    tier = min(8, tiles // 2, round(2 * a.batch * columns * tiles / workers))
    # Real lengths may be far shorter than declared, and then tiles that start close together wait for each other.
    if has_long_items and tier >= 4 and not config.group and (config.loose or not a.lengths):
        return 4 if a.lengths else 16 // tier, tier
    if has_long_items or a.lengths or not config.loose:
        # Each tile is shorter than the one it waits for, and catches up with it. So few of a column's run at once.
        group = max(group, workers // 8)
    return group, 0


def _schedule(a: Attention, config: BackwardConfig, one: Pass, target: Target, counter: Address) -> ScheduleArg:
    workers = target.multiprocessors
    heads = config.heads_per_item(a) if one.owns_keys else 1
    columns = a.heads // heads * (config.token_parts if one.owns_keys else 1)
    resident, streamed = (a.seq_kv, a.seq_q) if one.owns_keys else (a.seq_q, a.seq_kv)
    tiles = ceil_div(resident, RESIDENT)
    last_group = ceil_div(2 * workers, tiles) if a.band.right is not None or a.is_sparse else 1
    tier = 0
    if one.ordered:
        group, tier = _spacing(a, config, columns, workers)
    else:
        column_bytes = heads * streamed * (a.dim_qk + a.dim_v) * 2 * (1 + one.fused_dq)
        group = min(max(cost.l2_group_bytes(target) // column_bytes, 1), last_group)
    group = config.group or group
    return ScheduleArg(
        counter=counter,
        columns=columns,
        group=group,
        last_group=group if a.is_sparse and not a.lengths else max(group, last_group),  # the device raises it
        sorted_rounds=sorted_rounds(a.batch * columns, tiles, workers),
        tier=tier,
    )


def _dq_strips(problem: Backward, stream: int) -> int:
    a = problem.attention
    strips = a.batch * ceil_div(a.seq_q, _STRIP_ROWS)
    if a.lengths and problem.max_total_q is not None:  # one tile's must fit even if the lengths break the bound
        strips = min(strips, max(problem.max_total_q + a.batch * (_STRIP_ROWS - 1), stream) // _STRIP_ROWS)
    return strips * a.heads


def _sum_parts(problem: Backward, args: AttentionArgs, parts: Sequence[Address], counts: Sequence[int]) -> list[Launch]:
    """The launches that add up the parts of dK and of dV."""
    fp8, features, gradients = problem.fp8, features_of(problem), (problem.dk, problem.dv)
    storage = ((fp8.scale_dk, fp8.amax_dk), (fp8.scale_dv, fp8.amax_dv)) if fp8 else ((1.0, None),) * 2
    return [
        passes.sum_parts(gradient, features, args, address, count, scale=scale, amax=amax)
        for gradient, address, count, (scale, amax) in zip(gradients, parts, counts, storage, strict=True)
    ]


class BackwardFamily(Family[Backward, BackwardConfig]):
    problem_type, config_type = Backward, BackwardConfig

    def __init__(self, side_gradients: SideGradients) -> None:
        self._side_gradients = side_gradients

    def why_not(self, problem: Backward, target: Target) -> str | None:
        dtype = problem.attention.q.dtype
        if dtype not in SIXTEEN_BIT | FP8:
            return f"wgmma has no exact {dtype.name} product"
        return why_not_attention(problem, target)

    def configs(self, problem: Backward, target: Target) -> Iterable[BackwardConfig]:
        return backward_choice.configs(problem, target)

    def why_not_config(self, problem: Backward, config: BackwardConfig, target: Target) -> str | None:
        return why_not_config(problem, config, target)

    def estimate_us(self, problem: Backward, config: BackwardConfig, target: Target) -> float:
        return backward_choice.estimate_us(problem, config, target)

    def program(self, problem: Backward, config: BackwardConfig, target: Target) -> Program:
        a, features, args, workspace = problem.attention, features_of(problem), attention_args(problem), Arena()
        assert target.arch is not None
        every = passes_of(config, features)
        fused, ordered = every[0].fused_dq, every[0].ordered
        heads, parts = config.heads_per_item(a), config.has_parts(a)

        # What must start as zeros comes first: the sums unless they are added in order, then the counters.
        dq_strips = _dq_strips(problem, config.stream) * fused
        dq_sums = workspace.take("dq sums", dq_strips * _STRIP_ROWS * a.dim_qk * 4)
        claims = workspace.take("claims", CHUNK_BYTES * len(every))
        counters = a.batch * a.heads * ceil_div(a.seq_q, config.stream) * WARPGROUPS * ordered
        dq_counters = workspace.take("dq counters", round_up(4 * counters, CHUNK_BYTES))
        zeroed = range(claims if ordered else dq_sums, workspace.size)
        deltas = passes.take_deltas(a, workspace)
        counts = [group // heads * config.token_parts for group in (a.k_group, a.v_group)]
        dk_parts = passes.take_parts(problem.dk, counts[0], workspace) if parts else None
        dv_parts = passes.take_parts(problem.dv, counts[1], workspace) if parts else None

        lists = TileLists(a, args, target, workspace)
        fp8 = problem.fp8
        amaxes = (fp8.amax_dq, fp8.amax_dk, fp8.amax_dv, fp8.amax_dp) if fp8 else ()
        delta = passes.delta(problem, features, args, deltas, zeroed, overlaps=a.is_sparse)  # beside the lists
        launches = [*passes.clear_amaxes(*amaxes), delta]
        compiled = replace(config, head_parts=1, token_parts=1, group=0, loose=False)  # these are run-time arguments
        # Three passes take long to compile, so with grouped heads one set of kernels serves with and without parts.
        grouped = heads * config.head_parts > 1
        may_have_parts = parts or (grouped and config.passes == 3)
        gradients = (problem.do.dtype, problem.dq.dtype, problem.dk.dtype, problem.dv.dtype)
        for index, one in enumerate(every):
            counter = passes.in_workspace(claims + CHUNK_BYTES * index)
            schedule = _schedule(a, config, one, target, counter)
            items = a.batch * schedule.columns * ceil_div(a.seq_kv if one.owns_keys else a.seq_q, RESIDENT)
            many_items = items > target.multiprocessors
            arguments = BackwardParams(
                k=mapped_rows(a.k, features.lengths, one.keys),
                v=mapped_rows(a.v, features.lengths, one.keys),
                q=mapped_rows(a.q, features.lengths, one.queries),
                d_o=mapped_rows(problem.do, features.lengths, one.queries),
                bias=mapped_bias(a, one.queries) if config.staged_bias else None,
                schedule=schedule,
                heads_per_item=heads,
                token_parts=config.token_parts,
                is_loose=config.loose,
                is_first_pass=index == 0,
                has_unwritten_queries=features.lengths or (ordered and _has_blind_queries(a)),
                inverse_scale=1 / args.constant_scale if features.positive_scale else 0.0,
                deltas=deltas,
                dq_sums=passes.in_workspace(dq_sums),
                dq_strips=dq_strips,
                dq_counters=passes.in_workspace(dq_counters),
                dk_parts=dk_parts,
                dv_parts=dv_parts,
                dq=tensor_arg(problem.dq, chunked=True),
                dk=tensor_arg(problem.dk, chunked=True),
                dv=tensor_arg(problem.dv, chunked=True),
                attention=lists.args(one.owns_keys, WARPGROUP_ROWS, one.stream, WARPGROUPS, many_items),
                fp8=_fp8_arg(problem),
            ).pack()
            shape = (one.owns_keys and grouped, one.owns_keys and may_have_parts)
            main, *finish = _kernels(compiled, one, features, gradients, *shape, target.arch.shared_bytes)
            launches.append(Launch(main, min(items, target.multiprocessors), arguments, overlaps_previous=True))
            tiles = a.batch * a.heads * ceil_div(a.seq_q, one.stream)
            launches += [Launch(kernel, tiles, arguments, overlaps_previous=True) for kernel in finish]

        if dk_parts and dv_parts:
            launches += _sum_parts(problem, args, (dk_parts, dv_parts), counts)
        launches += passes.sink_gradient(problem, features, args, deltas)
        launches += self._side_gradients(problem, target, features, lists, deltas)
        launches += passes.rng_dump(a, features, args)
        deterministic = ((ordered and not config.loose) or not fused) and not problem.captured_gradients
        return Program((*lists.launches, *launches), workspace_bytes=workspace.size, deterministic=deterministic)


def _has_blind_queries(a: Attention) -> bool:
    """Whether the band may hide every key from some query."""
    return a.seq_q > a.seq_kv and (a.band.left is not None or a.band.right is not None)
