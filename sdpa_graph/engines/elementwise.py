"""Matmul and pointwise problems as any GPU kernel sees them. kernels/common/elementwise.h and matmul.h read these."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated

from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.divisor import Divisor, divisor
from sdpa_graph.engines.expression_cpp import function_source
from sdpa_graph.engines.params import I32, I64, U32, Address, Count, Ptr, Struct
from sdpa_graph.engines.source import constants
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, ScalarArg, live_strides, scalar_arg
from sdpa_graph.limits import MAX_RANK
from sdpa_graph.problems.dtypes import FP8, SIXTEEN_BIT, DataType
from sdpa_graph.problems.expression import Expression
from sdpa_graph.problems.matmul import Matmul
from sdpa_graph.problems.operand import Operand

MAX_LOADS = 32  # tensors that one kernel's expressions may read; with many more, the arguments would outgrow 4 KB


class StridedArg(Struct):
    data: Ptr
    stride: Annotated[tuple[I64, ...], Count(MAX_RANK)]  # 0 for a size-1 dim
    dim: Annotated[tuple[I32, ...], Count(MAX_RANK)]


class LoadArg(Struct):
    value: ScalarArg | None  # for a tensor of many elements, only its address counts
    stride: Annotated[tuple[I64, ...], Count(MAX_RANK)]


class LoadsArg(Struct):
    loads: Annotated[tuple[LoadArg, ...], Count(MAX_LOADS)]


class TileOrder(Struct):
    matrix: Divisor  # tiles in one
    band: Divisor
    height: Divisor  # of a band
    last_height: Divisor
    last_band: U32


class MatmulArgs(Struct):
    order: TileOrder
    a: StridedArg
    b: StridedArg
    c: StridedArg
    loads: LoadsArg


def strided_arg(operand: Operand, chunked: bool = False) -> StridedArg:
    """`chunked` says that the kernel moves 16 bytes at a time, which its address must then allow."""
    address = Address(operand.uid, alignment=CHUNK_BYTES if chunked else operand.itemsize)
    return StridedArg(data=address, stride=live_strides(operand), dim=operand.dim)


def loads_arg(operands: Sequence[Operand], rank: int) -> LoadsArg:
    strides = (((0,) * rank + live_strides(x))[-rank:] for x in operands)
    return LoadsArg(loads=tuple(LoadArg(value=scalar_arg(x), stride=s) for x, s in zip(operands, strides, strict=True)))


def why_not_loads(operands: Sequence[Operand]) -> str | None:
    if len(operands) > MAX_LOADS:
        return f"its pointwise ops read {len(operands)} tensors, and one kernel takes at most {MAX_LOADS}"
    return None


@functools.lru_cache(maxsize=256)
def expression_source(
    name: str, expression: Expression | None, operands: tuple[Operand, ...], stored_as: DataType
) -> str:
    return function_source(name, expression, operands, precise=True, stored_as=stored_as)


def matmul_loads(problem: Matmul) -> tuple[Operand, ...]:
    expressions = (problem.a_prologue, problem.b_prologue, problem.epilogue)
    return tuple(dict.fromkeys(x for expression in expressions if expression for x in expression.operands))


def matmul_source(problem: Matmul) -> str:
    """`Elementwise`, and the three functions that kernels/common/matmul.h calls. It holds no size.

    The epilogue gives a float where C is a narrower float, which the kernel then rounds, and else C's own type.
    """
    loads, c = matmul_loads(problem), problem.c
    members = {"rank": len(c.dim), "loads": len(loads), "a": problem.a.dtype, "b": problem.b.dtype, "c": c.dtype}
    members |= {"a_prologue": problem.a_prologue is not None, "b_prologue": problem.b_prologue is not None}
    result = DataType.FLOAT if c.dtype in SIXTEEN_BIT | FP8 else c.dtype
    return (
        constants("Elementwise", members)
        + expression_source("a_prologue", problem.a_prologue, loads, DataType.FLOAT)
        + expression_source("b_prologue", problem.b_prologue, loads, DataType.FLOAT)
        + expression_source("epilogue", problem.epilogue, loads, result)
    )


def _tile_order(down: int, across: int, band: int) -> TileOrder:
    height = min(band, down)
    last_band = (down - 1) // height
    return TileOrder(
        matrix=divisor(down * across),
        band=divisor(height * across),
        height=divisor(height),
        last_height=divisor(down - last_band * height),
        last_band=last_band,
    )


def matmul_args(
    problem: Matmul, chunked: tuple[bool, bool, bool], rows: int, columns: int, band: int = 8
) -> MatmulArgs:
    """`chunked` is for A, B and C. Tiles are `rows` by `columns`, and numbered in bands of `band` rows of them."""
    a, b, c = map(strided_arg, (problem.a, problem.b, problem.c), chunked)
    order = _tile_order(ceil_div(c.dim[-2], rows), ceil_div(c.dim[-1], columns), band)
    return MatmulArgs(order=order, a=a, b=b, c=c, loads=loads_arg(matmul_loads(problem), len(problem.c.dim)))


def tile_count(problem: Matmul, rows: int, columns: int) -> int:
    """The tiles that `ProductTile` numbers."""
    *batch, m, n = problem.c.dim
    return math.prod(batch) * ceil_div(m, rows) * ceil_div(n, columns)
