"""Device memory for programs that have no framework."""

from collections.abc import Sequence
from operator import index
from typing import Any, Self

import numpy as np

from sdpa_graph.backends.device import Device
from sdpa_graph.frontend.handles import HandleLike, queue_of
from sdpa_graph.planning.allocation import Allocation
from sdpa_graph.problems.dtypes import NUMPY, DataType
from sdpa_graph.problems.foreign_types import as_data_type
from sdpa_graph.problems.layout import as_stride, dense_strides, span_of


class DeviceArray(Allocation):
    """Uninitialised memory on the handle's device, freed when it is dropped. It exports DLPack.

    `dtype` is a `data_type`, or NumPy's or torch's. `strides` count elements, and are row-major by default.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: Any = np.uint8,
        handle: HandleLike = None,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        dim = tuple(map(index, shape)) if isinstance(shape, Sequence) else (index(shape),)
        stride = dense_strides(dim) if strides is None else as_stride(strides)
        if min(dim, default=0) < 0 or len(stride) != len(dim) or span_of(dim, stride) >= 2**60:
            raise ValueError(f"no array has the shape {dim} and the strides {stride}")
        if (known := as_data_type(dtype)) not in NUMPY:
            raise ValueError(f"an array cannot hold {known.name}")
        super().__init__(queue_of(handle).device, known, dim, stride)

    @classmethod
    def _on(cls, device: Device, dtype: DataType, shape: Sequence[int], strides: Sequence[int]) -> Self:
        """For a device that may have no handle."""
        array = cls.__new__(cls)
        Allocation.__init__(array, device, dtype, shape, strides)
        return array

    @classmethod
    def from_numpy(cls, array: np.ndarray[Any, Any], handle: HandleLike = None) -> Self:
        """A copy, dense in the array's axis order."""
        strides = [step // array.itemsize for step in np.empty_like(array).strides]
        return cls(array.shape, array.dtype, handle, strides=strides).copy_from(array)
