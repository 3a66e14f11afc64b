"""Writes an expression as a C++ function, for kernels to inline."""

import math
from collections.abc import Sequence

import numpy as np

from sdpa_graph.engines.source import CPP_TYPES
from sdpa_graph.problems.dtypes import DataType
from sdpa_graph.problems.expression import Apply, Argument, Cast, Constant, Expression, Index, Load
from sdpa_graph.problems.operand import Operand
from sdpa_graph.problems.symbols import inputs_of
from sdpa_graph.problems.value_types import typed_steps

_VALUE_TYPES = CPP_TYPES | {DataType.BOOLEAN: "bool"}
_IDENTITY = Expression((Argument(),))


def function_source(
    name: str,
    expression: Expression | None,
    operands: Sequence[Operand],
    precise: bool = False,
    stored_as: DataType = DataType.FLOAT,
) -> str:
    """Defines `template <class Inputs> DEVICE float NAME(const Inputs& in, float x0, float x1, float scale = 1)`.

    The arguments are x0 * scale and x1. `in` does all addressing: `operands[n]` is `in.template load<T>(n)`, or if it
    has one element `in.scalar(n)` (a float) or `in.integer(n)` (an i64), and a coordinate is `in.index(axis)`.
    With no expression, the function returns its first argument.

    Unless `precise`, what depends on an argument takes each op's cheap form, which suits scores of 16-bit inputs.
    With `stored_as`, the function returns that type in place of float, so that an integer result stays exact.
    """
    steps, lines, varies = typed_steps(expression or _IDENTITY), [], list[bool]()
    for position, (step, dtype, input_types, op) in enumerate(steps):
        varies.append(isinstance(step, Argument) or any(varies[n] for n in inputs_of(step)))
        match step:
            case Argument():
                value = "x1" if step.position else "x0 * scale"
            case Load():
                value = _load(step.operand, operands.index(step.operand), dtype)
            case Index():
                value = f"in.index({step.axis})"
            case Constant():
                value = _float_literal(step.value) if dtype == DataType.FLOAT else f"{step.value:d}LL"
            case Cast():
                value = f"convert<{_VALUE_TYPES[dtype]}>(convert<{_VALUE_TYPES[step.dtype]}>(v{step.input}))"
            case Apply():
                assert op is not None
                inputs = [
                    f"v{n}" if steps[n].type == wanted else f"{_VALUE_TYPES[wanted]}(v{n})"
                    for n, wanted in zip(step.inputs, input_types, strict=True)
                ]
                form = op.cheap_cpp if op.cheap_cpp and varies[-1] and not precise else op.cpp
                if step.op in ("mul", "div") and steps[step.inputs[0]].step == Argument() and not precise:
                    value = f"x0 * ({form.format('scale', inputs[1])})"  # with a scalar, one product for each score
                else:
                    value = form.format(*inputs)
        lines.append(f"  const {_VALUE_TYPES[dtype]} v{position} = {value};\n")
    return (
        '#include "common/pointwise.h"\nnamespace pointwise {\n'
        f"template <class Inputs>\n"
        f"DEVICE {CPP_TYPES[stored_as]} {name}(const Inputs& in, float x0, float x1, float scale = 1.f) {{\n"
        f"{''.join(lines)}  return convert<{_VALUE_TYPES[stored_as]}>(v{len(steps) - 1});\n}}\n"
        f"}}  // namespace pointwise\nusing pointwise::{name};\n"
    )


def _load(operand: Operand, slot: int, dtype: DataType) -> str:
    if math.prod(operand.dim) > 1:
        return f"convert<{_VALUE_TYPES[dtype]}>(in.template load<{CPP_TYPES[operand.dtype]}>({slot}))"
    return f"in.scalar({slot})" if dtype == DataType.FLOAT else f"{_VALUE_TYPES[dtype]}(in.integer({slot}))"


def _float_literal(value: float) -> str:
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    return f"{rounded:.9e}f" if np.isfinite(rounded) else f"bit_cast<float>({rounded.view(np.uint32):#x}u)"
