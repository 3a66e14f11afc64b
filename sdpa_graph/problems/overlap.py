"""Decides whether strided layouts share bytes. A question that is too hard to settle is answered no."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sdpa_graph.problems.operand import Operand

_MAX_WORK = 10_000  # candidate solutions that NumPy's solver may try


class Footprint(NamedTuple):
    """The bytes that a tensor occupies, relative to its address."""

    itemsize: int
    axes: tuple[tuple[int, int], ...]  # (stride in elements, size), by rising stride, of the axes that move an address

    @classmethod
    def of(cls, operand: Operand) -> "Footprint":
        """For a ragged tensor, that of one full sequence."""
        first = 1 if operand.ragged_offset else 0
        axes = zip(operand.stride[first:], operand.dim[first:], strict=True)
        return cls(operand.itemsize, tuple(sorted([axis for axis in axes if axis[1] > 1])))


def _phantom(footprint: Footprint, offset: int) -> np.ndarray[Any, Any]:
    """An array with this layout over no memory, for the solver alone."""
    interface = {
        "version": 3,
        "data": (2**60 + offset, True),
        "typestr": f"<u{footprint.itemsize}",  # for a void type, NumPy 2.1 reads the memory
        "shape": tuple(size for _, size in footprint.axes),
        "strides": tuple(stride * footprint.itemsize for stride, _ in footprint.axes),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=256)
def overlap(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether they provably share a byte when the second's address is `distance` bytes past the first's."""
    try:
        return np.shares_memory(_phantom(first, 0), _phantom(second, distance), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False


def overlaps_itself(footprint: Footprint) -> bool:
    """Two coinciding elements differ on some outermost axis, and can be moved along it until one is at 0."""
    reach = 0
    for n, (stride, size) in enumerate(footprint.axes):
        if stride <= reach:
            inner = footprint.axes[:n]
            if overlap(Footprint(1, inner), Footprint(1, (*inner, (stride, size - 1))), stride):
                return True
        reach += stride * (size - 1)
    return False
