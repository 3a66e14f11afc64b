"""Attention as docs/semantics.md defines it: whole matrices, in float64.

Each result comes with a tolerance for each element, from the roundings that a kernel is allowed: P, dS and the outputs
to their types, and everything else to fp32. Roundings are independent, so they add as a root sum of squares.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.cases import F32
from support.score_mods import SCORE_MODS

SCALE_S = 112.0  # for FP8: P, even after dropout at one half, stays in range
SIGMAS = 4  # times the largest error of each rounding; about ten standard deviations


class Expected(NamedTuple):
    value: np.ndarray
    tolerance: np.ndarray | float = 0.0


def rounding(x, dtype, scale=1.0):
    """The most that storing `x * scale` in `dtype` can change x."""
    info = ml_dtypes.finfo(dtype)
    return np.maximum(abs(x) * float(info.eps), (x != 0) * float(info.smallest_subnormal) / scale) / 2


def philox(counter, key, multipliers, rounds):
    """Random123's Philox, 2x32 with one multiplier and 4x32 with two."""
    x, key, word = [np.asarray(n, np.uint64) for n in counter], [np.asarray(n, np.uint64) for n in key], 2**32
    for _ in range(rounds):
        products = [x[2 * n] * np.uint64(m) for n, m in enumerate(multipliers)][::-1]
        x = [y for n, p in enumerate(products) for y in (p // word ^ x[2 * n + 1] ^ key[n], p % word)]
        key = [(k + step) % word for k, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=False)]
    return x


def random_kept(c, seed, offset):
    b, h, i, j = np.indices(c.score_dim(), np.uint64, sparse=True)
    seed, offset = (divmod(n % 2**64, 2**32)[::-1] for n in (seed, offset))
    w = philox((*offset, b, h), seed, (0xD2511F53, 0xCD9E8D57), 10)
    r = philox((i // 16 * 8 + i % 8 ^ w[0], j // 16 * 8 + j % 8 ^ w[1]), w[2:3], (0xD256D193,), 7)
    word = np.where(i % 16 < 8, r[0], r[1])
    return np.where(j % 16 < 8, word % 2**16, word // 2**16) >= min(65535, round(c.dropout * 65536))


def alibi_slopes(heads):
    n = 2 ** int(np.log2(heads))
    slopes = [2 ** (-8 * (h + 1) / n) for h in range(n)] + [2 ** (-4 * (2 * h + 1) / n) for h in range(heads - n)]
    return np.reshape(slopes, (-1, 1, 1))


class Reference:
    def __init__(self, case, inputs):
        c, t = self.c, self.t = case, inputs
        self.q, self.k, self.v = (np.repeat(t[name], c.h // t[name].shape[1], 1) for name in "qkv")
        i, j = np.arange(c.sq).reshape(-1, 1), np.arange(c.skv)
        shift = np.subtract(c.lens("k"), c.lens("q")).reshape(-1, 1, 1, 1) * c.bottom_right
        seen = c.live("q") & c.live("k").mT
        if c.left is not None:
            seen = seen & (j > i + shift - c.left)
        if c.right is not None:
            seen = seen & (j <= i + shift + c.right)
        if c.block_mask:
            seen = seen & (t["block_mask"][:, :, i // 128, j // 1024] >> j // 128 % 8 & 1 == 1)

        s, self.slope = c.scale * self.q @ self.k.mT, 1.0
        if c.score_mod:
            mod, arguments = SCORE_MODS[c.score_mod], (s, i, j, *t["captured"])
            s, self.slope = mod.value(*arguments), mod.slope(*arguments)
        if c.bias:
            s = s + t["bias"]
        if c.alibi:
            s = s - alibi_slopes(c.h) * abs(i + shift - j)
        s = np.where(seen, s, -np.inf)
        sink = np.where(c.live("q"), t["sink"] if c.sink else -np.inf, -np.inf)

        self.top = np.maximum(s.max(-1, keepdims=True), sink)
        base = np.where(np.isneginf(self.top), 0, self.top)
        self.total = np.exp(s - base).sum(-1, keepdims=True) + np.exp(sink - base)
        self.p, self.p_sink = (np.exp(x - base) / np.maximum(self.total, 1) for x in (s, sink))
        self.kept = t["dropout_mask"] if c.dropout_mask else random_kept(c, t["seed"], t["offset"]) if c.dropout else 1
        self.weights = self.kept / (1 - c.dropout)

        # How far a score may be off, and so relatively how far its probability. FP8 tensor cores sum in 14 bits,
        # and kernels for narrow types may approximate exp.
        size = 4 + abs(c.scale) * abs(self.q) @ abs(self.k).mT + abs(np.where(np.isneginf(s), 0, s))
        self.blur = size * (1e-4 if c.fp8 else 1e-6) + (c.dtype != F32) * 5e-5
        self.row_blur = (self.p * self.blur).sum(-1, keepdims=True) + 4e-6
        dropped = self.p * self.weights
        self.dropped_noise = rounding(dropped, c.dtype, SCALE_S if c.fp8 else 1) + dropped * self.blur

    def forward(self):
        c, blur = self.c, SIGMAS * self.row_blur
        o = product(self.p * self.weights, self.dropped_noise, self.v)
        # The row's sum may be that of the rounded probabilities.
        o = Expected(o.value, o.tolerance + abs(o.value) * (blur + float(ml_dtypes.finfo(c.dtype).eps) / 2))
        with np.errstate(divide="ignore"):
            stats = self.top + np.log(self.total)
        return dict(
            o=o,
            stats=Expected(stats, blur),
            score_max=Expected(self.top, blur),
            score_sum_exp=Expected(self.total, 2 * blur * self.total),
            rng_dump=Expected(np.broadcast_to(1.0 * self.kept, c.score_dim())),
            amax_s=amax(Expected(self.p, SIGMAS * self.p * self.blur)),
            amax_o=amax(o),
        )

    def backward(self, o):
        """`o` is O as the backward pass is given it. Also returns the scale at which FP8 should store dS."""
        c, do = self.c, self.t["do"]
        dp, dp_size = self.weights * (do @ self.v.mT), self.weights * np.sqrt(do**2 @ self.v.mT**2)
        delta, delta_size = (do * o).sum(-1, keepdims=True), np.linalg.norm(do * o, axis=-1, keepdims=True)
        ds = self.p * (dp - delta)
        ds_noise = self.blur * (abs(ds) + self.p * (dp_size + delta_size))
        dx = ds * self.slope * c.scale
        dx_blur = ds_noise * (abs(self.slope) + 0.1) * abs(c.scale)
        scale_dp = float(F32(100 / max(abs(dx).max(), 1e-3)))
        # A kernel may round dS before or after it applies the attention scale.
        dx_noise = dx_blur + rounding(dx, c.do_dtype, scale_dp if c.fp8 else 1 / max(1, abs(c.scale)))

        def of_groups(x, heads):
            return summed(Expected(*(y.reshape(c.b, heads, -1, *y.shape[2:]) for y in x)), (2,), keepdims=False)

        out = dict(
            dq=product(dx, dx_noise, self.k),
            dk=of_groups(product(dx.mT, dx_noise.mT, self.q), c.hk),
            dv=of_groups(product((self.p * self.weights).mT, self.dropped_noise.mT, do), c.hv),
        )
        out |= {f"amax_{name}": amax(x) for name, x in out.items()} | {"amax_dp": amax(Expected(dx, SIGMAS * dx_blur))}
        broadcast = tuple(n for n, axis in enumerate("bhqk") if axis not in c.bias)
        out["dbias"] = summed(Expected(ds, SIGMAS * (ds_noise + rounding(ds, c.dtype))), broadcast)
        dsink_noise = SIGMAS * self.row_blur * self.p_sink * (abs(delta) + delta_size)
        out["dsink"] = summed(Expected(-self.p_sink * delta, dsink_noise), (0, 2))
        out["rng_dump"] = Expected(np.broadcast_to(1.0 * self.kept, c.score_dim()))
        return out, scale_dp


def product(x, noise, y):
    return Expected(x @ y, SIGMAS * np.sqrt(noise**2 @ y**2))


def summed(x, axes, keepdims=True):
    return Expected(x.value.sum(axes, keepdims=keepdims), np.sqrt((x.tolerance**2).sum(axes, keepdims=keepdims)))


def amax(x):
    return Expected(abs(x.value).max(keepdims=True), x.tolerance.max())
