"""Matrix products and stand-alone pointwise work."""

from dataclasses import dataclass

from sdpa_graph.problems.dtypes import DataType
from sdpa_graph.problems.expression import Expression
from sdpa_graph.problems.operand import Operand


@dataclass(frozen=True, slots=True)
class Matmul:
    """c = epilogue(a_prologue(a) @ b_prologue(b)), summed in fp32. All three have one rank; batch dims broadcast.

    Argument 0 of a prologue is the stored element, and of the epilogue the product.
    """

    a: Operand  # (..., M, K)
    b: Operand  # (..., K, N)
    c: Operand  # (..., M, N)
    dtype: DataType  # HALF, BFLOAT16 or FLOAT: what both factors are rounded to after their prologues
    a_prologue: Expression | None = None
    b_prologue: Expression | None = None
    epilogue: Expression | None = None


@dataclass(frozen=True, slots=True)
class Pointwise:
    """Each element of `out` is `expression`, which has no arguments, at that element's coordinates."""

    expression: Expression
    out: Operand
