"""The decode kernel's choices, and which of them are legal."""

from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.family import Config
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper.shared import tile_bytes, why_not_shared
from sdpa_graph.problems.attention import Attention, Forward

ROWS = KEYS = 16  # of a tile
MAX_CLUSTER = 8
MAX_SPLITS = 256


@dataclass(frozen=True)
class DecodeConfig(Config):
    family: ClassVar[str] = "hopper_decode"

    warps: int = 8
    stages: int = 2  # tiles of K, and of V, that a warp keeps in flight
    blocks: int = 1  # of a cluster
    splits: int = 1  # the clusters that share a column's keys

    def grid(self, a: Attention) -> int:
        return columns(a) * self.splits * self.blocks


def group_rows(a: Attention) -> int:
    """The queries of all the heads that share K and V. Up to a tile's rows of them are a column."""
    return a.shared_group * a.seq_q


def columns(a: Attention) -> int:
    return a.batch * a.heads // a.shared_group * ceil_div(group_rows(a), ROWS)


def stage_bytes(features: Features) -> int:
    return tile_bytes(KEYS, features.dim_qk, 2) + tile_bytes(KEYS, features.dim_v, 2)


def warp_bytes(c: DecodeConfig, features: Features) -> int:
    """A warp's ring, where kernels/hopper/decode_merge.h later leaves its rows."""
    return max(c.stages * stage_bytes(features), ROWS * (features.dim_v * 4 + 32))


def shared_bytes(c: DecodeConfig, features: Features) -> int:
    """The rings, a barrier, and an inbox for every block's part of this block's share of the pieces."""
    return c.warps * warp_bytes(c, features) + 16 + (ROWS * features.dim_v // 4 + MAX_CLUSTER) * 32


def why_not_config(problem: Forward, c: DecodeConfig, target: Target) -> str | None:
    assert target.arch is not None
    bounds = {"warps": (1, 16), "stages": (1, 8), "blocks": (1, MAX_CLUSTER), "splits": (1, MAX_SPLITS)}
    if reason := c.why_not_within(bounds):
        return reason
    if c.grid(problem.attention) >= 1 << 31:
        return "there are more blocks than a grid can hold"
    return why_not_shared(shared_bytes(c, features_of(problem)), target.arch.shared_bytes)
