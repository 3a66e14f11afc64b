"""A block's resources: the rings in its shared memory, and the registers of its warpgroups."""

from typing import NamedTuple

from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.source import constants

WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
PANEL_BYTES = 128
STEP_BYTES = 32
_SWIZZLE_PERIOD = 1024
_BLOCK_BYTES = 227 << 10
_WGMMA_REGISTERS = 30  # that ptxas 13.0 asks for besides the sums of one wgmma, as read from its errors


def tile_bytes(rows: int, features: int, itemsize: int) -> int:
    return rows * ceil_div(features * itemsize, PANEL_BYTES) * PANEL_BYTES


class Region(NamedTuple):
    """A ring of `stages` buffers, `copies` times over. With no stages it is absent."""

    stages: int
    stage_bytes: int
    copies: int = 1
    barriers: bool = True


def scratch_region(warps: int) -> Region:
    """What kernels/hopper/store.h passes rows through. `SharedMemory` halves it where tiles leave too little room."""
    return Region(warps, 512, barriers=False)


class SharedMemory:
    def __init__(self, **regions: Region) -> None:
        self._place(regions)
        if self.size > _BLOCK_BYTES and (scratch := regions.get("scratch")):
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

    def only(self, name: str) -> "SharedMemory":
        """The same regions, with all but one absent."""
        return SharedMemory(**{key: r if key == name else r._replace(stages=0) for key, r in self._regions.items()})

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


def why_not_shared(shared: SharedMemory, budget: int) -> str | None:
    return f"it needs {shared.size} bytes of shared memory, and a block has {budget}" if shared.size > budget else None


def _starting_registers(warpgroups: int) -> int:
    """A thread's even share of 64K, in units of 8, in a block of these consumers and a producer."""
    return 512 // (warpgroups + 1) // 8 * 8


def register_split(warpgroups: int, lean_producer: bool) -> dict[str, int]:
    """Registers a thread, for `Cfg`, once the block has dealt anew those that it starts with."""
    if warpgroups == 1:
        return {"producer_registers": 0, "consumer_registers": 255}
    pool = _starting_registers(warpgroups) * (warpgroups + 1)
    consumer = (pool - (24 if lean_producer else 32)) // warpgroups // 8 * 8
    return {"producer_registers": pool - consumer * warpgroups, "consumer_registers": consumer}


def why_not_registers(need: int, widest: int, warpgroups: int, lean_producer: bool) -> str | None:
    """A consumer needs `need` in all, and its widest product has `widest` columns.

    ptxas holds each single instruction to the registers that the block starts with, however many a consumer gains.
    """
    if need > (have := register_split(warpgroups, lean_producer)["consumer_registers"]):
        return f"it needs at least {need} registers, and a consumer has {have}"
    if (need := widest // 2 + _WGMMA_REGISTERS) > (have := _starting_registers(warpgroups)):
        return f"a product of {widest} columns needs {need} registers, and {warpgroups} warpgroups start with {have}"
    return None
