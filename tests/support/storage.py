"""A tensor in a device's memory. Every byte starts as 0xFF, which is NaN in every float type, and so do guard bands."""

import math
import tempfile
import weakref

import numpy as np
import pytest

from sdpa_graph import DeviceError

GUARD_BYTES = 256  # --no-guards sets it to 0
_HUGE = 1 << 30
_PIECE = 1 << 16  # of a buffer that spans gigabytes, only the pieces that hold elements are ever touched


def allocate(device, size):
    try:
        return device.allocate(size)
    except (DeviceError, MemoryError) as error:
        if size > _HUGE and "memory" in str(error).lower():
            pytest.skip(f"the device has no room for {size >> 30} GB")
        raise


def guard_bytes(device):
    """On each side of a buffer. The emulator itself reports any access past an allocation, even a read."""
    return 0 if device.target.kind == "emulate" else GUARD_BYTES


def strides_of(dim, layout="bhsd", row_gap=0):
    stride, size = [1] * 4, 1
    for axis in map("bhsd".index, reversed(layout)):
        stride[axis] = size
        size *= dim[axis] + (row_gap if axis == 3 else 0)
    return tuple(stride)


def dense_strides(dim):
    return tuple(math.prod(dim[axis + 1 :]) for axis in range(len(dim)))


class Stored:
    """With `starts` it is ragged: they replace the batch stride, and only the rows in `live` are its own.

    It begins `shift` elements past an aligned address.
    """

    def __init__(self, device, dim, dtype, stride=None, starts=None, live=True, shift=0):
        self.device, self.dim, self.dtype, self.starts = device, tuple(dim), np.dtype(dtype), starts
        self.stride = tuple(stride or dense_strides(dim))
        terms = [index * step for index, step in zip(np.indices(dim, sparse=True), self.stride, strict=True)]
        if starts is not None:
            terms[0] = np.reshape(starts[: dim[0]], terms[0].shape)
        self.own = np.broadcast_to(starts is None or live, dim)
        first = guard_bytes(device) + shift * self.dtype.itemsize
        positions = first + sum(terms)[self.own] * self.dtype.itemsize
        self._size = int(positions.max(initial=first)) + self.dtype.itemsize + guard_bytes(device)
        touched = np.zeros(-(-self._size // _PIECE), bool)
        touched[0] = touched[-1] = touched[positions // _PIECE] = True
        self._pieces = np.flatnonzero(touched).tolist()
        in_image = (np.cumsum(touched) - 1)[positions // _PIECE] * _PIECE + positions % _PIECE
        self._elements = in_image // self.dtype.itemsize
        if self._size > _HUGE and device.memory == "cpu":  # a sparse file takes no room, and nothing fills it
            with tempfile.TemporaryFile() as file:
                self._mapping = np.memmap(file, mode="w+", shape=self._size)
            self._base = self._mapping.ctypes.data
        else:
            self._base = allocate(device, self._size)
            weakref.finalize(self, device.free, self._base).atexit = False
        self.address = self._base + first
        self._written = np.full(
            (len(self._pieces) - 1) * _PIECE + self._size - self._pieces[-1] * _PIECE, 0xFF, np.uint8
        )
        self.clear()

    def clear(self):
        self._written[:] = 0xFF
        self._upload()

    def write(self, values):
        self._written.view(self.dtype)[self._elements] = np.broadcast_to(values, self.dim)[self.own].astype(self.dtype)
        self._upload()
        return self

    def read(self):
        """The elements, in their own type. Rows that are not its own read as zero."""
        values = np.zeros(self.dim, self.dtype)
        values[self.own] = self._image().view(self.dtype)[self._elements]
        return values

    def unchanged(self):
        return np.array_equal(self._image(), self._written)

    def wrote_outside(self):
        image = self._image()
        image.reshape(-1, self.dtype.itemsize)[self._elements] = 0xFF
        return not (image == 0xFF).all()

    def _copies(self, image):
        for n, piece in enumerate(self._pieces):
            yield self._base + piece * _PIECE, image.ctypes.data + n * _PIECE, min(_PIECE, self._size - piece * _PIECE)

    def _upload(self):
        for address, host_address, size in self._copies(self._written):
            self.device.upload(address, host_address, size)

    def _image(self):
        image = np.empty_like(self._written)
        for address, host_address, size in self._copies(image):
            self.device.download(host_address, address, size)
        return image
