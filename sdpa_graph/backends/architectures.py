"""One row for each chip."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Architecture:
    name: str  # "sm_90", "gfx942"
    vendor: Literal["nvidia", "amd"]
    compiler_target: str  # "sm_90a", "gfx942"
    wave_size: int
    shared_bytes: int  # the most that one block may use
    multiprocessors: int  # of a typical product, for planning with no device
    has_wgmma: bool = False  # with the tensor copy engine and register reallocation
    overlaps_launches: bool = False


ARCHITECTURES = {
    row.name: row
    for row in (
        Architecture("sm_80", "nvidia", "sm_80", 32, 163 << 10, 108),
        Architecture("sm_90", "nvidia", "sm_90a", 32, 227 << 10, 132, has_wgmma=True, overlaps_launches=True),
        Architecture("gfx942", "amd", "gfx942", 64, 64 << 10, 304),
    )
}
