"""The tiles and rings in a block's shared memory."""

from typing import NamedTuple

from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.source import constants

WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
PANEL_BYTES = 128
STEP_BYTES = 32
_SWIZZLE_PERIOD = 1024
BLOCK_BYTES = 227 << 10


def tile_bytes(rows: int, features: int, itemsize: int) -> int:
    return rows * ceil_div(features * itemsize, PANEL_BYTES) * PANEL_BYTES


class Region(NamedTuple):
    """A ring of `stages` buffers, `copies` times over. With no stages it is absent."""

    stages: int
    stage_bytes: int
    copies: int = 1
    barriers: bool = True


ABSENT = Region(0, 0)


def scratch_region(warps: int) -> Region:
    """What kernels/hopper/store.h passes rows through. `SharedMemory` halves it where tiles leave too little room."""
    return Region(warps, 512, barriers=False)


class SharedMemory:
    def __init__(self, **regions: Region) -> None:
        self._place(regions)
        if self.size > BLOCK_BYTES and (scratch := regions.get("scratch")):
            self._place({**regions, "scratch": scratch._replace(stage_bytes=scratch.stage_bytes // 2)})

    def _place(self, regions: dict[str, Region]) -> None:
        self._regions, self._arena = regions, Arena()
        # Tiles come first, as each is a whole number of swizzle periods.
        for name, region in sorted(regions.items(), key=lambda item: item[1].stage_bytes % _SWIZZLE_PERIOD != 0):
            self._arena.take(name, region.copies * region.stages * region.stage_bytes)
        for name, region in regions.items():
            self._arena.take(f"{name} barriers", 16 * region.copies * region.stages * region.barriers)

    @property
    def size(self) -> int:
        return self._arena.size

    def region(self, name: str) -> Region:
        return self._regions[name]

    def only(self, *names: str) -> "SharedMemory":
        """The same regions, with all but these absent."""
        return SharedMemory(**{key: r if key in names else r._replace(stages=0) for key, r in self._regions.items()})

    def source(self) -> str:
        """`Shared::Name` for each region, as kernels/hopper/pipeline.h's `Ring` takes it."""
        offsets = self._arena.offsets
        structs = "".join(
            constants(
                name.title().replace("_", ""),
                {
                    "stages": region.stages,
                    "stage_bytes": region.stage_bytes,
                    "offset": offsets[name],
                    "barriers": offsets[f"{name} barriers"],
                },
            )
            for name, region in self._regions.items()
        )
        return f"namespace Shared {{\n{structs}}}\n"


def why_not_shared(need: int, budget: int) -> str | None:
    return f"it needs {need} bytes of shared memory, and a block has {budget}" if need > budget else None
