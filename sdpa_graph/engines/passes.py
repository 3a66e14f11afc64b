"""The small kernels around the main ones, for both GPU engines. Their sources are in kernels/passes."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

from sdpa_graph.backends.launch import WORKSPACE, Kernel, Launch
from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.divisor import Divisor, divisor
from sdpa_graph.engines.features import AttentionArgs, Features, attention_args, features_of
from sdpa_graph.engines.params import I32, I64, Address, Count, Ptr, Struct
from sdpa_graph.engines.source import assemble, constants
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, ScalarArg, TensorArg, has_whole_chunks, scalar_arg, tensor_arg
from sdpa_graph.problems.attention import Attention, Backward, Forward
from sdpa_graph.problems.dtypes import DataType
from sdpa_graph.problems.operand import Operand, Scalar

_SPLITS_AT_ONCE = 4
_THREADS = 256


def in_workspace(offset: int) -> Address:
    return Address(WORKSPACE, offset, CHUNK_BYTES)


def amax_address(amax: Operand | None) -> Address | None:
    return Address(amax.uid, alignment=4) if amax else None


@functools.lru_cache(maxsize=1024)
def kernel(
    name: str, params: type[Struct], features: Features | None, threads: int, shared_bytes: int = 0, **cfg: int
) -> Kernel:
    definitions = (features.source() if features else "") + constants("Cfg", {"threads": threads, **cfg})
    return assemble(name, f"passes/{name}.h", params, definitions, threads, shared_bytes)


class RegionArg(Struct):
    start: Ptr
    words: I64


class ClearParams(Struct):
    regions: Annotated[tuple[RegionArg, ...], Count(6)]


def clear(regions: Sequence[tuple[Address, int]]) -> Launch:
    """Zero each (address, bytes). The next launch may overlap this one."""
    params = ClearParams(regions=tuple(RegionArg(start=start, words=size // 4) for start, size in regions))
    blocks = min(ceil_div(max(size for _, size in regions), 16 * _THREADS), 4096)
    return Launch(kernel("clear", ClearParams, None, _THREADS), blocks, params.pack())


def clear_amaxes(*amaxes: Operand | None) -> tuple[Launch, ...]:
    """The launch that zeroes those that are present, if any is."""
    regions = [(address, 4) for address in map(amax_address, amaxes) if address]
    return (clear(regions),) if regions else ()


class RowOutputs(Struct):
    """The forward pass's outputs other than O and Stats."""

    score_max: TensorArg | None
    score_sum_exp: TensorArg | None
    scale_o: ScalarArg | None = None
    amax_s: Ptr = None
    amax_o: Ptr = None


def row_outputs(problem: Forward) -> RowOutputs:
    rows = RowOutputs(score_max=tensor_arg(problem.score_max), score_sum_exp=tensor_arg(problem.score_sum_exp))
    if fp8 := problem.fp8:
        rows.scale_o = scalar_arg(fp8.scale_o)
        rows.amax_s, rows.amax_o = amax_address(fp8.amax_s), amax_address(fp8.amax_o)
    return rows


class SplitsArg(Struct):
    outputs: Ptr
    totals: Ptr
    count: I32


def partial_rows(rows: int, dim_v: int, workspace: Arena, count: int = 0) -> SplitsArg:
    outputs, totals = workspace.take("partial outputs", rows * dim_v * 4), workspace.take("partial totals", rows * 8)
    return SplitsArg(outputs=in_workspace(outputs), totals=in_workspace(totals), count=count)


def splits_arg(a: Attention, count: int, workspace: Arena) -> SplitsArg:
    """Room for the partial results of `count` splits of each row's keys."""
    return partial_rows(a.batch * a.heads * a.seq_q * count, a.dim_v, workspace, count)


class PlannedWorkArg(Struct):
    """Where the list of kernels/common/planned_work.h lies."""

    summary: Ptr
    items: Ptr
    cut_queries: Ptr
    packs: Divisor  # of heads


class TailArg(Struct):
    """See kernels/common/tail.h."""

    first_item: I32
    items: I32  # 0 if there is no tail
    splits: Divisor  # of each
    rows: Divisor  # of each: its queries, times the heads of a pack
    item_queries: I32
    pack_heads: Divisor
    packs: Divisor  # of a sequence
    tiles: Divisor  # of a sequence's queries


class CombineArg(Struct):
    o: TensorArg | None
    splits: SplitsArg | None
    rows: RowOutputs


class CombineParams(Struct):
    merge: CombineArg
    work: PlannedWorkArg | None = None
    tail: TailArg | None = None
    sharers_log2: I32 = 0
    queries: Divisor
    heads: Divisor
    attention: AttentionArgs


def partial_constants(features: Features, output: DataType) -> dict[str, Any]:
    """What kernels/common/partial.h reads from `Cfg`."""
    return {"output": output, "piece_width": math.gcd(features.dim_v, 4)}


def merge_constants(
    features: Features, output: DataType, invariant: bool = False, at_once: int = _SPLITS_AT_ONCE
) -> dict[str, Any]:
    """The same for kernels/common/merge_splits.h."""
    return {"invariant": invariant, "splits_at_once": at_once, **partial_constants(features, output)}


def combine_arg(problem: Forward, splits: SplitsArg | None) -> CombineArg:
    return CombineArg(o=tensor_arg(problem.attention.o), splits=splits, rows=row_outputs(problem))


def _combine(problem: Forward, threads: int, splits: SplitsArg, invariant: bool, at_once: int, **fields: Any) -> Launch:
    a, features = problem.attention, features_of(problem)
    params = CombineParams(
        merge=combine_arg(problem, splits),
        queries=divisor(a.seq_q),
        heads=divisor(a.heads),
        attention=attention_args(problem),
        **fields,
    )
    planned = params.work is not None
    size = _THREADS if planned else 128
    cfg = merge_constants(features, a.o.dtype, invariant, at_once)
    made = kernel("combine", CombineParams, features, size, planned=planned, tail=params.tail is not None, **cfg)
    return Launch(made, ceil_div(threads, size), params.pack(), overlaps_previous=True)


def _pieces(a: Attention) -> int:
    return a.dim_v // math.gcd(a.dim_v, 4)


def combine(problem: Forward, splits: SplitsArg) -> Launch:
    """Merge the splits that the previous launch wrote, for live rows only. It writes padded rows and raises amaxes."""
    a = problem.attention
    # Lanes that share a piece read different splits. With many of them, a wave would read too little of each line.
    at_once = _SPLITS_AT_ONCE * (4 if splits.count > 32 and a.dim_v > 256 else 1)
    sharers_log2 = min((ceil_div(splits.count, at_once) - 1).bit_length(), 5)
    threads = a.batch * a.heads * a.seq_q * _pieces(a) << sharers_log2
    return _combine(problem, threads, splits, False, at_once, sharers_log2=sharers_log2)


def combine_tail(problem: Forward, tail: TailArg, splits: SplitsArg) -> Launch:
    """The same for the items of a list's tail."""
    threads = tail.items * tail.rows.value * _pieces(problem.attention)
    return _combine(problem, threads, splits, False, _SPLITS_AT_ONCE, tail=tail)


def combine_cut_queries(
    problem: Forward, work: PlannedWorkArg, splits: SplitsArg, multiprocessors: int, invariant: bool
) -> Launch:
    """The same for the queries that a planned list cut. The main launch waits for the list before it allows this."""
    a = problem.attention
    threads = min(a.batch * a.heads * a.seq_q * _pieces(a) * 32, multiprocessors * 1024)
    return _combine(problem, threads, splits, invariant, _SPLITS_AT_ONCE * (1 + invariant), work=work)


class RngDumpParams(Struct):
    dump: TensorArg | None
    attention: AttentionArgs


def rng_dump(a: Attention, features: Features, args: AttentionArgs) -> tuple[Launch, ...]:
    """The launch that fills `rng_dump`, if there is one."""
    if a.rng_dump is None:
        return ()
    made = kernel("rng_dump", RngDumpParams, features, _THREADS, output=a.rng_dump.dtype)
    params = RngDumpParams(dump=tensor_arg(a.rng_dump), attention=args)
    return (Launch(made, min(a.batch * a.heads * a.seq_q, 1024), params.pack()),)


class DeltaParams(Struct):
    o: TensorArg | None
    d_o: TensorArg | None
    deltas: Ptr
    zeroed: Ptr
    zeroed_chunks: I64
    descale_o: ScalarArg | None
    descale_do: ScalarArg | None
    attention: AttentionArgs


def take_deltas(a: Attention, workspace: Arena) -> Address:
    return in_workspace(workspace.take("deltas", a.batch * a.heads * a.seq_q * 4))


def delta(
    problem: Backward, features: Features, args: AttentionArgs, deltas: Address, zeroed: range, overlaps: bool = False
) -> Launch:
    """Fill `deltas`, and zero the workspace's bytes `zeroed`, whole chunks. The next launch may overlap this one.

    If it `overlaps` the launches before it, it reads nothing of theirs, and ends only after they have.
    """
    a, fp8 = problem.attention, problem.fp8
    chunked = has_whole_chunks(a.o) and has_whole_chunks(problem.do) and a.o.itemsize == problem.do.itemsize
    lanes, rows = 8, 64
    cfg = {"output": a.o.dtype, "gradient": problem.do.dtype, "chunked": chunked, "lanes": lanes, "rows": rows}
    params = DeltaParams(
        o=tensor_arg(a.o, chunked),
        d_o=tensor_arg(problem.do, chunked),
        deltas=deltas,
        zeroed=in_workspace(zeroed.start),
        zeroed_chunks=len(zeroed) // CHUNK_BYTES,
        descale_o=scalar_arg(fp8.descale_o if fp8 else None),
        descale_do=scalar_arg(fp8.descale_do if fp8 else None),
        attention=args,
    )
    blocks = a.batch * a.heads * ceil_div(a.seq_q, rows)
    return Launch(kernel("delta", DeltaParams, features, 128, **cfg), blocks, params.pack(), overlaps_previous=overlaps)


class SinkGradientParams(Struct):
    dsink: TensorArg | None
    deltas: Ptr
    attention: AttentionArgs


def sink_gradient(problem: Backward, features: Features, args: AttentionArgs, deltas: Address) -> tuple[Launch, ...]:
    """The launch that fills dSink, if there is one."""
    if problem.dsink is None:
        return ()
    made = kernel("sink_gradient", SinkGradientParams, features, _THREADS, 4 * _THREADS, output=problem.dsink.dtype)
    params = SinkGradientParams(dsink=tensor_arg(problem.dsink), deltas=deltas, attention=args)
    return (Launch(made, problem.attention.heads, params.pack()),)


class SumPartsParams(Struct):
    out: TensorArg | None
    parts: Ptr
    count: I32
    heads: I32
    scale: ScalarArg | None
    amax: Ptr
    attention: AttentionArgs


def take_parts(gradient: Operand, count: int, workspace: Arena) -> Address:
    batch, heads, tokens, dim = gradient.dim
    return in_workspace(workspace.take(f"parts of {gradient.uid}", batch * heads * count * tokens * dim * 4))


def sum_parts(
    gradient: Operand,
    features: Features,
    args: AttentionArgs,
    parts: Address,
    count: int,
    *,
    queries: bool = False,
    scale: Scalar = 1.0,
    amax: Operand | None = None,
) -> Launch:
    """Store the sum of `count` parts, times `scale`; padded rows become zeros. `queries` is true for dQ."""
    batch, heads, tokens, dim = gradient.dim
    rows = 16
    cfg = {"output": gradient.dtype, "dim": dim, "rows": rows, "queries": queries}
    params = SumPartsParams(
        out=tensor_arg(gradient),
        parts=parts,
        count=count,
        heads=heads,
        scale=scalar_arg(scale),
        amax=amax_address(amax),
        attention=args,
    )
    made = kernel("sum_parts", SumPartsParams, features, _THREADS, **cfg)
    return Launch(made, batch * heads * ceil_div(tokens, rows), params.pack(), overlaps_previous=True)
