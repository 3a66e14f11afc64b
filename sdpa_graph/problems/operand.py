"""A tensor as an engine sees it: a UID and a layout."""

from dataclasses import dataclass

from sdpa_graph.problems.dtypes import ITEMSIZE, DataType


@dataclass(frozen=True, slots=True)
class Operand:
    uid: int
    dtype: DataType
    dim: tuple[int, ...]
    stride: tuple[int, ...]  # in elements; that of a size-1 dim means nothing
    ragged_offset: "Operand | None" = None  # entry b replaces b * stride[0]
    by_value: bool = False  # one element, read from host memory on each call
    alignment: int = 16  # bytes that the address, and each ragged sequence's, is promised to be a multiple of

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def span(self) -> int:
        """Elements from the first to the last, inclusive, if the tensor is not ragged."""
        return 1 + sum((n - 1) * step for n, step in zip(self.dim, self.stride, strict=True))


# A number known when the graph is declared, or a one-element tensor on the host or the device.
Scalar = float | int | Operand
