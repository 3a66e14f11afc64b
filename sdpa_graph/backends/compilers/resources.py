"""Reads what a kernel uses from its binary. Both vendors' binaries are 64-bit ELF files."""

import struct
from dataclasses import dataclass

_EM_AMDGPU = 224
_SHT_NOTE = 7
# Attributes in a cubin's section .nv.info, numbered as cuobjdump -elf shows them.
_NV_SIZED_FORMAT, _NV_STACK_BYTES, _NV_REGISTERS = 4, 0x12, 0x2F
_NV_RESERVED_SHARED_BYTES = 1024  # the system's part of each block, which cubins count in from sm_90 on


@dataclass(frozen=True, slots=True)
class Resources:
    registers: int  # vector registers of a lane, accumulation registers included
    static_shared_bytes: int  # beside `Kernel.shared_bytes`, which the launch asks for
    scratch_bytes: int  # memory of each lane, for spilled registers and arrays that did not stay in registers


def resources_of(binary: bytes) -> Resources:
    """For a cubin or an AMD code object that holds one kernel."""
    sections = _sections(binary)
    if struct.unpack_from("<H", binary, 18)[0] == _EM_AMDGPU:
        notes = b"".join(binary[start : start + size] for _, kind, start, size in sections if kind == _SHT_NOTE)
        keys = (".vgpr_count", ".group_segment_fixed_size", ".private_segment_fixed_size")
        return Resources(*(_metadata_number(notes, key) for key in keys))
    info = next(binary[start : start + size] for name, _, start, size in sections if name == ".nv.info")
    attributes = _nv_attributes(info)
    shared = sum(size for name, _, _, size in sections if name.startswith(".nv.shared.") and ".reserved." not in name)
    if any(name.startswith(".nv.shared.reserved.") for name, *_ in sections):
        shared = max(0, shared - _NV_RESERVED_SHARED_BYTES)
    return Resources(attributes[_NV_REGISTERS], shared, attributes.get(_NV_STACK_BYTES, 0))


def _sections(elf: bytes) -> list[tuple[str, int, int, int]]:
    """Each section's name, type, start and size."""
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 40)
    headers = [struct.unpack_from("<II16xQQ", elf, table + index * entry_size) for index in range(count)]
    names = headers[names_index][2]
    return [
        (elf[names + name : elf.index(0, names + name)].decode(), kind, start, size)
        for name, kind, start, size in headers
    ]


def _metadata_number(notes: bytes, key: str) -> int:
    """The unsigned integer that follows a short key in the MessagePack metadata of a code object."""
    packed_key = bytes([0xA0 + len(key)]) + key.encode()
    at = notes.index(packed_key) + len(packed_key)
    return notes[at] if notes[at] < 0x80 else int.from_bytes(notes[at + 1 : at + 1 + (1 << notes[at] - 0xCC)], "big")


def _nv_attributes(info: bytes) -> dict[int, int]:
    """The largest value of each attribute whose payload is a symbol's index and a number."""
    attributes: dict[int, int] = {}
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if form == _NV_SIZED_FORMAT and size == 8:
            attributes[attribute] = max(attributes.get(attribute, 0), struct.unpack_from("<I", info, at + 8)[0])
        at += 4 + (size if form == _NV_SIZED_FORMAT else 0)
    return attributes
