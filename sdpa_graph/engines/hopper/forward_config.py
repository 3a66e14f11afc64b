"""The forward kernel's choices, and which of them are legal."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.family import Config, added
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.consumer import carry_overflow, qk_steps, short_carry, tile_registers, with_carry
from sdpa_graph.engines.hopper.maps import can_stage_bias
from sdpa_graph.engines.hopper.registers import why_not_registers
from sdpa_graph.engines.hopper.shared import (
    ABSENT,
    WARPGROUP_ROWS,
    Region,
    SharedMemory,
    scratch_region,
    tile_bytes,
    why_not_shared,
)
from sdpa_graph.engines.tile_lists import heads_share_lists, why_not_listed
from sdpa_graph.problems.attention import Attention, Forward
from sdpa_graph.problems.dtypes import ITEMSIZE

MAX_SPLITS = 256
MAX_TAIL_SPLITS = 16
MAX_SHORT_CARRY_KEYS = 1 << 16  # see kernels/hopper/forward_flush.h


@dataclass(frozen=True)
class ForwardConfig(Config):
    family: ClassVar[str] = "hopper_fwd"

    warpgroups: int = 2  # consumers, of 64 rows each
    keys: int = 128  # in a tile
    stages: int = 2  # of K, and of V
    q_stages: int = 1
    held: int = 0  # 32-byte steps of Q that are kept in registers
    pack: int = 1  # query heads that share a tile's rows
    splits: int = 1  # of each row's keys, among blocks
    bias_stages: int = 0  # with none, threads read the bias from global memory
    early: int = 0  # scores of each row that a thread exponentiates while P V still runs, at a register each
    pingpong: bool = True  # whether warpgroups take strict turns
    dynamic: bool = False  # whether blocks claim items from a counter, at the price of a launch that clears it
    lean: bool = False  # whether the producer gives up all the registers that it can
    short_carry: bool = added(False, formerly=False)  # whether FP8's sums are flushed to 16 bits
    transposed_v: bool = added(False, formerly=False)  # whether a first pass transposes an FP8 V, into the workspace
    tail_splits: int = added(1, formerly=1)  # of each item that is left over after the blocks' last full round

    @property
    def queries(self) -> int:
        """Tokens in a warpgroup's rows."""
        return WARPGROUP_ROWS // self.pack

    @property
    def item_queries(self) -> int:
        return self.queries * self.warpgroups

    def skips(self, features: Features) -> bool:
        """Whether the diagonal hides whole tiles from some of an item's warpgroups."""
        return features.right_bound and self.item_queries > self.keys

    def has_plain_loop(self, features: Features) -> bool:
        """Whether unmasked tiles get a copy of the main loop. It takes longer to compile, so only where it pays."""
        if cost.is_busy(features) or self.warpgroups == 1 or max(features.dim_qk, features.dim_v) > 128:
            return False
        if features.fp8:
            return self.warpgroups == 3
        return features.right_bound or (self.keys == 128 and not features.lengths)

    def compiled(self) -> "ForwardConfig":
        """The config whose kernel this one uses: the numbers of splits and the counter are run-time arguments."""
        return self.but(splits=min(self.splits, 2), tail_splits=min(self.tail_splits, 2), dynamic=False)

    def query_tiles(self, a: Attention) -> int:
        """Of a sequence."""
        return ceil_div(a.seq_q, self.item_queries)

    def items(self, a: Attention) -> int:
        return a.batch * (a.heads // self.pack) * self.splits * self.query_tiles(a)

    def tail_items(self, a: Attention, workers: int) -> int:
        """Those that are split: the items left over after the last full round, if `tail_splits` asks for that."""
        return self.items(a) % workers if self.tail_splits > 1 else 0

    def transposed_tiles(self, a: Attention) -> int:
        """Those of V in the workspace. Each head has one of zeros after its last."""
        return self.transposed_v * a.batch * a.heads // a.v_group * (ceil_div(a.seq_kv, self.keys) + 1)


@functools.lru_cache(maxsize=1024)
def shared_memory(config: ForwardConfig, features: Features) -> SharedMemory:
    regions = _regions(config, features)
    if config.short_carry:
        return SharedMemory(**regions, carry=short_carry(features, config.warpgroups))
    return with_carry(features, config.warpgroups, segmented=features.fp8, **regions)


def transposing_shared_memory(config: ForwardConfig, features: Features) -> SharedMemory:
    """Of the pass that transposes V: one tile in each form."""
    regions = _regions(config.but(transposed_v=False), features) | {"carry": ABSENT}
    used = ("v", "stored_v", "landing")
    return SharedMemory(**{name: region._replace(stages=int(name in used)) for name, region in regions.items()})


def overflow_bytes(config: ForwardConfig, features: Features) -> int:
    """Of a block's carry, those that lie in the workspace."""
    has_whole_carry = features.fp8 and not config.short_carry
    return carry_overflow(features, shared_memory(config, features)) if has_whole_carry else 0


def _regions(config: ForwardConfig, features: Features) -> dict[str, Region]:
    size, transposes = ITEMSIZE[features.element], features.fp8 and not config.transposed_v
    v = Region(config.stages, tile_bytes(config.keys, features.dim_v, size))
    transposed_v = Region(2 if transposes else config.stages, tile_bytes(features.dim_v, config.keys, size))
    return {
        "q": Region(config.q_stages, tile_bytes(WARPGROUP_ROWS, features.dim_qk, size), config.warpgroups),
        "k": Region(config.stages, tile_bytes(config.keys, features.dim_qk, size)),
        "v": transposed_v if features.fp8 else v,
        "stored_k": ABSENT,
        "stored_v": v if transposes else ABSENT,
        "bias": Region(config.bias_stages, tile_bytes(config.warpgroups * WARPGROUP_ROWS, config.keys, 2)),
        "scratch": scratch_region(4 * config.warpgroups),
        "work": Region(2, 48 if features.sparse else 32),
        "landing": Region(1, 0),
    }


@functools.lru_cache(maxsize=1024)
def _why_not_kernel(c: ForwardConfig, features: Features, shared_bytes: int) -> str | None:
    """The reasons that hold for every size of problem."""
    bounds = {
        "warpgroups": (1, 4),
        "keys": (16, 256),
        "stages": (2, 8),
        "q_stages": (1, 4),
        "held": (0, qk_steps(features)),
        "pack": (1, WARPGROUP_ROWS),
        "splits": (1, MAX_SPLITS),
        "tail_splits": (1, MAX_TAIL_SPLITS),
        "bias_stages": (0, 2),
        "early": (0, c.keys // 4),
    }
    if reason := c.why_not_within(bounds):
        return reason
    if c.keys % (32 if features.fp8 else 16):
        return f"{c.keys} keys are not a multiple of {32 if features.fp8 else 16}"
    if (c.short_carry or c.transposed_v) and not features.fp8:
        return "only FP8 has a carry to shorten, or a V to transpose"
    if c.transposed_v and features.lengths:
        return "V is transposed beforehand only where sequences have no lengths of their own"
    if reason := why_not_shared(shared_memory(c, features).size, shared_bytes):
        return reason
    needed = tile_registers(features, c.keys, c.held, c.early) + 12
    return why_not_registers(needed, max(c.keys, features.dim_v), c.warpgroups, c.lean)


def has_like_items(a: Attention) -> bool:
    """Whether every item walks all the keys."""
    return a.band.left is None and a.band.right is None and not (a.lengths or a.is_sparse)


def why_not_config(problem: Forward, c: ForwardConfig, target: Target) -> str | None:
    a, features = problem.attention, features_of(problem)
    assert target.arch is not None
    if reason := _why_not_kernel(c, features, target.arch.shared_bytes):
        return reason
    if c.short_carry and a.seq_kv > MAX_SHORT_CARRY_KEYS:
        return f"a short carry keeps sums right for at most {MAX_SHORT_CARRY_KEYS} keys"
    if c.tail_splits > 1 and (c.splits > 1 or not has_like_items(a)):
        return "a tail is split only where all items are alike and whole: with no band, lengths, sparse mask or splits"
    if a.shared_group % c.pack:
        return f"{c.pack} heads do not share one head of K and of V"
    if max(c.items(a), c.transposed_tiles(a)) >= 1 << 30:
        return "there are more items than the schedule can count"
    if c.pack > 1 and not heads_share_lists(a):
        return "each head has its own mask, so heads cannot share a tile"
    if reason := why_not_listed(a, c.queries, c.keys):
        return reason
    if c.bias_stages and (c.pack > 1 or features.fp8 or not can_stage_bias(a)):
        return "only an aligned 16-bit bias of unpacked 16-bit heads is staged"
    return None
