"""Encodes tensor maps for runtime/copy_engine.cpp, under the rules of cuTensorMapEncodeTiled."""

import ctypes
import struct

from sdpa_graph.backends.arguments import MapWriter
from sdpa_graph.backends.launch import TensorMap
from sdpa_graph.errors import DeviceError

_DESCRIPTOR = struct.Struct("<8sQ5Q4Q5HHH")
_MARK = b"tnsormap"


def _broken_rule(layout: TensorMap) -> str | None:
    if (len(layout.dim), len(layout.stride_bytes), len(layout.box)) != (5, 4, 5):
        return "it takes 5 dims, 4 strides and 5 box sizes"
    row_bytes = layout.box[0] * layout.itemsize
    rules = {
        "elements are 1, 2, 4 or 8 bytes": layout.itemsize in (1, 2, 4, 8),
        "dims are from 1 to 2^32": all(1 <= dim <= 2**32 for dim in layout.dim),
        "strides are multiples of 16 below 2^40": all(
            0 <= step < 2**40 and step % 16 == 0 for step in layout.stride_bytes
        ),
        "box sizes are from 1 to 256": all(1 <= size <= 256 for size in layout.box),
        "a box's row is a multiple of 16 bytes": row_bytes % 16 == 0,
        "a swizzle spans 0, 32, 64 or 128 bytes": layout.swizzle_bytes in (0, 32, 64, 128),
        # The driver takes a shorter row too, but where its rows then lie is not documented.
        "a swizzled box's row is as long as the swizzle's span": layout.swizzle_bytes in (0, row_bytes),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def map_writer(place: int, layout: TensorMap) -> MapWriter:
    if rule := _broken_rule(layout):
        raise DeviceError(f"{layout} cannot be encoded: {rule}")
    fields = (*layout.dim, *layout.stride_bytes, *layout.box, layout.itemsize, layout.swizzle_bytes)

    def write(address: int) -> None:
        if address % 16 or not 0 <= address < 2**64:
            raise DeviceError(f"a tensor map's address must be a multiple of 16 from 0 to 2^64, not {address:#x}")
        ctypes.memmove(place, _DESCRIPTOR.pack(_MARK, address, *fields), _DESCRIPTOR.size)

    return write
