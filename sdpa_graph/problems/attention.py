"""Attention, with every spelling of an option reduced to one. Dims are (batch, head, token, feature)."""

import math
from dataclasses import dataclass

from sdpa_graph.problems.expression import Expression
from sdpa_graph.problems.operand import Operand, Scalar

MASK_BLOCK = 128  # queries and keys for each bit of a block mask, as in kernels/common/mask.h


@dataclass(frozen=True, slots=True)
class Band:
    """Query i sees key j if i + shift - left < j <= i + shift + right. None is an open bound.

    The shift is 0, or with `bottom_right` the sequence's key count less its query count.
    """

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False


@dataclass(frozen=True, slots=True)
class Lengths:
    """The live tokens of each sequence, INT32 (B,1,1,1). Present only when they mask."""

    q: Operand
    kv: Operand


@dataclass(frozen=True, slots=True)
class RandomDropout:
    probability: float
    seed: Scalar
    offset: Scalar

    @property
    def threshold(self) -> int:
        """A score is kept if its 16-bit draw is at least this."""
        return min(65535, round(self.probability * 65536))


@dataclass(frozen=True, slots=True)
class MaskDropout:
    """Probabilities are multiplied by `mask`, which broadcasts to the scores, and by `scale`."""

    mask: Operand
    scale: Scalar


@dataclass(frozen=True, slots=True)
class Fp8Inputs:
    """The factors that both directions of FP8 attention take."""

    descale_q: Scalar
    descale_k: Scalar
    descale_v: Scalar
    descale_s: Scalar
    scale_s: Scalar


@dataclass(frozen=True, slots=True)
class Attention:
    """What the two directions share. `o` and `stats` are written by the forward pass and read by the backward."""

    q: Operand
    k: Operand  # with `k_table`, a pool of (pages, heads, page size, features); likewise `v`
    v: Operand
    o: Operand
    stats: Operand | None
    seq_kv: int
    scale: Scalar = 1.0
    band: Band = Band()
    lengths: Lengths | None = None
    k_table: Operand | None = None
    v_table: Operand | None = None
    bias: Operand | None = None
    alibi: bool = False
    block_mask: Operand | None = None
    sink: Operand | None = None
    score_mod: Expression | None = None  # argument 0 is the scaled score
    dropout: RandomDropout | MaskDropout | None = None
    rng_dump: Operand | None = None
    fp8: Fp8Inputs | None = None

    @property
    def batch(self) -> int:
        return self.q.dim[0]

    @property
    def heads(self) -> int:
        return self.q.dim[1]

    @property
    def seq_q(self) -> int:
        return self.q.dim[2]

    @property
    def dim_qk(self) -> int:
        return self.q.dim[3]

    @property
    def dim_v(self) -> int:
        return self.v.dim[3]

    @property
    def k_group(self) -> int:
        """Query heads for each head of K."""
        return self.heads // self.k.dim[1]

    @property
    def v_group(self) -> int:
        return self.heads // self.v.dim[1]

    @property
    def shared_group(self) -> int:
        """Neighbouring query heads that share both a head of K and a head of V."""
        return math.gcd(self.k_group, self.v_group)

    def group_divisor(self, at_most: int) -> int:
        """The largest divisor of `shared_group` up to `at_most`, and at least 1."""
        group = self.shared_group
        return max((n for n in range(1, min(group, at_most) + 1) if group % n == 0), default=1)


@dataclass(frozen=True, slots=True)
class Fp8Forward:
    """An amax is None if the graph does not output it."""

    scale_o: Scalar
    amax_s: Operand | None
    amax_o: Operand | None


@dataclass(frozen=True, slots=True)
class Forward:
    attention: Attention
    score_max: Operand | None = None
    score_sum_exp: Operand | None = None
    fp8: Fp8Forward | None = None


@dataclass(frozen=True, slots=True)
class Fp8Backward:
    descale_o: Scalar
    descale_do: Scalar
    descale_dp: Scalar
    scale_dq: Scalar
    scale_dk: Scalar
    scale_dv: Scalar
    scale_dp: Scalar
    amax_dq: Operand | None
    amax_dk: Operand | None
    amax_dv: Operand | None
    amax_dp: Operand | None


@dataclass(frozen=True, slots=True)
class Backward:
    attention: Attention
    do: Operand
    dq: Operand
    dk: Operand
    dv: Operand
    dbias: Operand | None = None
    dsink: Operand | None = None
    # Present with score_mod: from the scaled score (argument 0) and the gradient of score_mod's result (argument 1)
    # to the gradient of the scaled score. It is the user's score_mod_bprop, or else the derivative.
    score_gradient: Expression | None = None
    deterministic: bool = False
    max_total_q: int | None = None
    max_total_kv: int | None = None
    fp8: Fp8Backward | None = None
