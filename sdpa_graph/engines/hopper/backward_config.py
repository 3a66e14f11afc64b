"""The backward kernel's choices, the passes that they imply, and which of them are legal."""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div, round_up
from sdpa_graph.engines.family import Config, added, renamed
from sdpa_graph.engines.features import Features, features_of
from sdpa_graph.engines.hopper.maps import can_stage_bias
from sdpa_graph.engines.hopper.registers import why_not_registers
from sdpa_graph.engines.hopper.shared import (
    STEP_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    Region,
    SharedMemory,
    scratch_region,
    tile_bytes,
    why_not_shared,
)
from sdpa_graph.engines.tensor_args import CHUNK_BYTES
from sdpa_graph.engines.tile_lists import why_not_listed
from sdpa_graph.problems.attention import Attention, Backward
from sdpa_graph.problems.dtypes import ITEMSIZE

WARPGROUPS = 2
RESIDENT = WARPGROUPS * WARPGROUP_ROWS
_FACTOR_BYTES = 2  # of an element in the gradients' products


@dataclass(frozen=True)
class BackwardConfig(Config):
    family: ClassVar[str] = "hopper_bwd"

    passes: int = 1  # 1: all gradients at once; 2: dK and dV, then dQ; 3: dV, dK, dQ
    stream: int = 64  # tokens in a streamed tile
    dq_stream: int = 0  # the same for dQ's own pass, if it differs
    stages: int = 2  # of the streamed tiles, where shared memory allows
    resident_stages: int = 1  # of K, in a pass that owns the keys, or of Q
    held_for_scores: int = renamed(0, word="heldx")  # 32-byte steps of the resident K or Q that stay in registers
    held_for_dp: int = renamed(0, word="heldu")  # likewise of the resident V or dO
    outboxes: int = 1  # for each warpgroup's share of dQ
    head_parts: int = 1  # items among which the query heads that share K and V are divided
    token_parts: int = 1  # items among which a key tile's queries are divided
    group: int = 0  # columns that are scheduled together; 0 leaves it to the problem
    ordered: bool = True  # whether key tiles add to dQ in turn; see kernels/hopper/dq.h
    staged_bias: bool = False
    pingpong: bool = True
    lean: bool = True  # whether the producer gives up all the registers that it can
    loose: bool = added(False, formerly=False)  # if ordered: only the first and last key tiles keep their turns

    def heads_per_item(self, a: Attention) -> int:
        return a.shared_group // self.head_parts

    def has_parts(self, a: Attention) -> bool:
        """Whether several items add to one tile of dK or dV."""
        return self.token_parts > 1 or self.heads_per_item(a) < max(a.k_group, a.v_group)


@dataclass(frozen=True)
class Pass:
    """One launch of kernels/hopper/backward.h. These are members of its `Cfg`."""

    owns_keys: bool
    value_gradient: bool
    key_gradient: bool
    fused_dq: bool
    ordered: bool
    stream: int
    held_for_scores: int
    held_for_dp: int

    @property
    def queries(self) -> int:
        """Of a tile."""
        return self.stream if self.owns_keys else RESIDENT

    @property
    def keys(self) -> int:
        return RESIDENT if self.owns_keys else self.stream

    @property
    def needs_ds(self) -> bool:
        """Whether it computes dP and dS, and from them dK or its own dQ. A pass for dV alone needs only P."""
        return self.key_gradient or not self.owns_keys

    @property
    def label(self) -> str:
        keys = "dk" * self.key_gradient + "dv" * self.value_gradient
        return "dq" * (self.fused_dq or not self.owns_keys) + keys

    def dq_columns(self, features: Features) -> int:
        """Of a warpgroup's piece of dQ."""
        return features.dim_qk if self.stream > WARPGROUP_ROWS else ceil_div(features.dim_qk, 64) * 32

    def tile_registers(self, features: Features) -> int:
        gradients = features.dim_v * self.value_gradient + features.dim_qk * self.needs_ds
        scores = self.stream if self.needs_ds else self.stream * 3 // 4
        dq = self.stream // 2 + self.dq_columns(features) // 2 if self.fused_dq else 0
        return gradients // 2 + max(scores, dq) + 4 * (self.held_for_scores + self.held_for_dp * self.needs_ds)


def stream_unit(features: Features) -> int:
    """FP8 tiles are widened a warp's worth of rows at a time."""
    return 32 if features.fp8 else 16


def passes_of(c: BackwardConfig, features: Features) -> tuple[Pass, ...]:
    def one(owns_keys: bool, dv: bool, dk: bool, stream: int = c.stream) -> Pass:
        fused = c.passes == 1
        return Pass(owns_keys, dv, dk, fused, fused and c.ordered, stream, c.held_for_scores, c.held_for_dp)

    if c.passes == 1:
        return (one(True, True, True),)
    keys = (one(True, True, True),) if c.passes == 2 else (one(True, True, False), one(True, False, True))
    return (*keys, one(False, False, False, c.dq_stream or c.stream))


def _query_value_bytes(features: Features) -> tuple[int, int]:
    """The size of a query's shift and of its delta: an addend's, where the subtraction can be part of the product.

    See kernels/hopper/backward_query_values.h.
    """
    adds_shifts = (features.positive_scale or features.fp8) and not features.score_mod
    adds_deltas = not (features.fp8 or features.random_dropout or features.mask_dropout)  # these scale dP first
    return CHUNK_BYTES if adds_shifts else 4, CHUNK_BYTES if adds_deltas else 4


@functools.lru_cache(maxsize=1024)
def shared_memory(c: BackwardConfig, one: Pass, features: Features, budget: int) -> SharedMemory:
    """Where the streamed tiles do not fit, dO or V gives up stages first: without dV, a step reads it only once.

    A single pass needs dO for most of a step and the bias only briefly, so there the bias gives up its second stage.
    """
    names = ("k", "v", "q", "d_o") if one.owns_keys else ("q", "d_o", "k", "v")
    size = ITEMSIZE[features.element]

    def widened(wanted: bool, rows: int, dim: int) -> Region:
        """See kernels/hopper/backward_factors.h."""
        return Region(2 * (features.fp8 and wanted), tile_bytes(rows, dim, _FACTOR_BYTES), barriers=False)

    k_bytes = tile_bytes(round_up(features.dim_qk, 64), RESIDENT, size)
    transposed_keys = Region(int(features.fp8), k_bytes, barriers=False)
    ds_bytes = tile_bytes(one.stream, RESIDENT, size) if features.fp8 else tile_bytes(RESIDENT, one.stream, size)

    def with_stages(stages: int, fewer_stages: int, bias_stages: int, addends: bool = False) -> SharedMemory:
        shift_bytes, delta_bytes = _query_value_bytes(features) if addends else (4, 4)
        tiles = (
            Region(c.resident_stages, tile_bytes(RESIDENT, features.dim_qk, size)),
            Region(int(one.needs_ds), tile_bytes(RESIDENT, features.dim_v, size)),
            Region(stages, tile_bytes(one.stream, features.dim_qk, size)),
            Region(fewer_stages, tile_bytes(one.stream, features.dim_v, size)),
        )
        return SharedMemory(
            **dict(zip(names, tiles, strict=True)),
            factor_q=widened(one.key_gradient, one.queries, features.dim_qk),
            factor_d_o=widened(one.value_gradient, one.queries, features.dim_v),
            factor_k=transposed_keys if one.fused_dq else widened(not one.owns_keys, one.keys, features.dim_qk),
            shifts=Region(stages * one.owns_keys, shift_bytes * one.stream, barriers=False),
            deltas=Region(fewer_stages * one.key_gradient, delta_bytes * one.stream, barriers=False),
            bias=Region(c.staged_bias * bias_stages, tile_bytes(one.queries, one.keys, 2)),
            ds=Region(2 * one.fused_dq, ds_bytes),
            outbox=Region(c.outboxes * one.fused_dq, WARPGROUP_ROWS * one.dq_columns(features) * 4, WARPGROUPS),
            sum_arrival=Region(int(one.ordered), 0, WARPGROUPS),
            handover=Region(2 * one.ordered, 16, WARPGROUPS),
            writers=Region(3 * features.fp8, WARPGROUPS * WARPGROUP_THREADS * 8, barriers=False),
            scratch=scratch_region(4 * WARPGROUPS),
            work=Region(2, 32),
            landing=Region(int(features.left_bound or features.right_bound), 0),
        )

    bias_choices = (1,) if one.stream > 64 else (2, 1) if one.fused_dq else (2,)
    # Several passes gain nothing by addends, and lack the registers.
    addend_choices = (True, False) if one.fused_dq else (False,)
    for fewer_stages, bias_stages, addends in itertools.product(range(c.stages, 0, -1), bias_choices, addend_choices):
        if (shared := with_stages(c.stages, fewer_stages, bias_stages, addends)).size <= budget:
            return shared
    # Some released configs lack room only for the shifts of Q's further stages. They must still run.
    shifts = shared.region("shifts")
    if shared.size - (shifts.stages - 1) * shifts.stage_bytes <= budget:
        return with_stages(c.stages - 1, 1, bias_stages)
    return shared


def why_not_config(problem: Backward, c: BackwardConfig, target: Target) -> str | None:
    a, features = problem.attention, features_of(problem)
    assert target.arch is not None
    group = a.shared_group
    bounds = {
        "passes": (1, 3),
        "stream": (16, 128),
        "dq_stream": (0, 128 * (c.passes > 1)),
        "stages": (2, 4),
        "resident_stages": (1, 2),
        "held_for_scores": (0, ceil_div(a.dim_qk * a.q.itemsize, STEP_BYTES)),
        "held_for_dp": (0, ceil_div(a.dim_v * a.q.itemsize, STEP_BYTES)),
        "outboxes": (1, 2),
        "head_parts": (1, group),
        "token_parts": (1, 128),
        "group": (0, 1024),
    }
    if reason := c.why_not_within(bounds):
        return reason
    unit = stream_unit(features)
    if c.stream % unit or c.dq_stream % unit or group % c.head_parts:
        return f"streams must be multiples of {unit}, and head_parts must divide {group}"
    if a.batch * a.heads * c.token_parts * ceil_div(a.seq_kv, RESIDENT) >= 1 << 30:
        return "there are more items than the schedule can count"
    if c.passes == 1:
        if c.stream not in (64, 128) or (c.stream == 64 and a.dim_qk <= 32):
            return "one pass needs a tile of dQ that the two warpgroups can share"
        if c.stream == 64 and a.dim_qk > 128:
            return "one pass splits dQ's features in two panels at most"
        if problem.deterministic and (c.loose or not c.ordered):
            return "adding to dQ in any order is not deterministic"
        if a.is_sparse and c.ordered:
            return "a sparse mask would leave gaps in the order of additions to dQ"
    if features.fp8 and not c.pingpong:
        return "in FP8 the warpgroups must take turns, which order the tiles that they convert for each other"
    if c.staged_bias and not can_stage_bias(a):
        return "only an aligned 16-bit bias is staged"
    budget, widest = target.arch.shared_bytes, max(c.stream, c.dq_stream, a.dim_qk, a.dim_v)
    for one in passes_of(c, features):
        if reason := why_not_listed(a, one.queries, one.keys):
            return reason
        if reason := why_not_shared(shared_memory(c, one, features, budget).size, budget):
            return reason
        if reason := why_not_registers(one.tile_registers(features) + 12, widest, WARPGROUPS, c.lean):
            return reason
    return None
