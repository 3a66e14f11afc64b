"""The run-time side of kernels/common/divisor.h."""

from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.params import U32, Struct


class Divisor(Struct):
    """Lets a kernel divide by multiplying, where a load waits for the quotient."""

    value: U32
    multiplier: U32
    shift: U32


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value=value, multiplier=ceil_div(1 << 31 + shift, value), shift=shift)
