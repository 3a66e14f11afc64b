"""Runs an attention case and compares every output with the reference.

    check(Case(d=128, right=0, lens_q=(72, 5)), Place("emulate:sm_90", "hopper"))

Padding, gaps and unused pages hold NaN. The backward pass takes the reference's O and Stats, so each direction is
tested alone. `forward_call` and `backward_call` stop before the build, for tests that interfere.
"""

import numpy as np
import pytest

import sdpa_graph as sg
from support.call import Call
from support.cases import BF16, F16, F32, TOKEN_TENSORS, draw_inputs, fp8_scale
from support.reference import SCALE_S, Reference
from support.score_mods import SCORE_MODS
from support.storage import Stored, strides_of


def check(case, place, seed=0, **given):
    """Both directions, if the case has both. `given` replaces the drawn q, k, v, do, bias or sink."""
    check_forward(case, place, seed=seed, **given)
    if case.has_backward:
        check_backward(case, place, seed=seed, **given)


def check_forward(case, place, config=None, seed=0, **given):
    return built(forward_call(case, place, seed, **given), config).execute().verify()


def check_backward(case, place, config=None, seed=0, **given):
    call = built(backward_call(case, place, seed, **given), config).execute().verify()
    if case.deterministic:
        first = {name: stored.read().tobytes() for name, stored in call.outputs.items()}
        for _ in range(2):
            call.execute()
            assert not [name for name, x in call.outputs.items() if x.read().tobytes() != first[name]], "reruns differ"
    return call


def built(call, config=None):
    """Every engine must take every case, but for hopper, which may leave some to portable."""
    try:
        return call.build(config)
    except sg.cudnnGraphNotSupportedError as refusal:
        if call.place.engine != "hopper" or config or call.suits_hopper():
            raise
        pytest.skip(f"hopper leaves this to portable: {str(refusal).splitlines()[-1].strip()}")


def forward_call(case, place, seed=0, **given):
    c, call = case, AttentionCall(case, place, draw_inputs(case, seed, **given))
    want, options = Reference(c, call.t).forward(), call.options()
    for name in ("score_max", "score_sum_exp") * c.score_outputs + ("rng_dump",) * c.rng_dump:
        options[name] = call.result(name, want[name], F32)
    inputs, scale_o = [call.tokens(name) for name in "qkv"], 1.0
    if c.fp8:
        scale_o = fp8_scale("o", want["o"].value)
        factors = call.factors(**call.descales("q", "k", "v"), descale_s=1 / SCALE_S, scale_s=SCALE_S, scale_o=scale_o)
        o, stats, *amaxes = call.graph.sdpa_fp8(*inputs, **factors, generate_stats=c.stats, **options)
        for name, tensor in zip(("amax_s", "amax_o"), amaxes, strict=True):
            call.result(name, want[name], F32, tensor)
    else:
        o, stats = call.graph.sdpa(*inputs, generate_stats=c.stats, **options)
    call.result("o", want["o"], c.out_dtype, o, scale_o)
    if c.stats:
        call.result("stats", want["stats"], F32, stats)
    return call


def backward_call(case, place, seed=0, **given):
    c, call = case, AttentionCall(case, place, draw_inputs(case, seed, **given))
    t, reference, options = call.t, Reference(c, call.t), call.options(backward=True)
    saved = reference.forward()
    t["scale_o"], t["scale_stats"] = fp8_scale("o", saved["o"].value) if c.fp8 else 1.0, 1.0
    t["o"] = (saved["o"].value * t["scale_o"]).astype(c.out_dtype).astype(np.float64) / t["scale_o"]
    t["stats"] = saved["stats"].value
    want, scale_dp = reference.backward(t["o"])
    if c.bias and c.dbias:
        options["dBias"] = call.result("dbias", want["dbias"], c.bias_dtype)
    if c.sink:
        options["dSink_token"] = call.result("dsink", want["dsink"], F32)
    if c.rng_dump and not c.fp8:
        options["rng_dump"] = call.result("rng_dump", want["rng_dump"], F32)
    if c.max_total and not c.fp8:
        for side, lens in (("q", c.lens_q), ("kv", c.lens_kv)):
            options[f"max_total_seq_len_{side}"] = max(1, sum(lens) if c.max_total is True else c.max_total)
    options["use_deterministic_algorithm"] = c.deterministic
    inputs = [call.tokens(name) for name in ("q", "k", "v", "o", "do", "stats")]
    scales = {name: fp8_scale(name, want[name].value) if c.fp8 else 1.0 for name in ("dq", "dk", "dv")}
    if c.fp8:
        descales = call.factors(
            **call.descales("q", "k", "v", "o", "do"), descale_s=1 / SCALE_S, descale_dp=1 / scale_dp
        )
        factors = call.factors(scale_s=SCALE_S, **{f"scale_{n}": x for n, x in scales.items()}, scale_dp=scale_dp)
        results = call.graph.sdpa_fp8_backward(*inputs, *descales.values(), *factors.values(), **options)
        for name, tensor in zip(("amax_dq", "amax_dk", "amax_dv", "amax_dp"), results[3:], strict=True):
            call.result(name, want[name], F32, tensor)
    else:
        results = call.graph.sdpa_backward(*inputs, **options)
    for (name, scale), tensor in zip(scales.items(), results, strict=False):
        call.result(name, want[name], c.out_dtype, tensor, scale)
    return call


def column(values, dtype=np.int32):
    return np.array(values, dtype).reshape(-1, 1, 1, 1)


class AttentionCall(Call):
    """Stores a case's tensors as it says."""

    def __init__(self, case, place, inputs):
        super().__init__(place, case.dtype)
        self.c, self.t, self.pools = case, inputs, {}

    def suits_hopper(self):
        c, stored = self.c, self.inputs | self.outputs
        rows = [stored[name] for name in TOKEN_TENSORS[:8] if name in stored]
        aligned = all(x.stride[3] == 1 and all(step and step % 8 == 0 for step in x.stride[:3]) for x in rows)
        sized = all(d % 8 == 0 and d <= 256 for d in (c.d, c.dv))
        return c.dtype in (F16, BF16) and c.out_dtype == c.dtype and aligned and sized

    def stored(self, name, dim, dtype):
        c, starts, live = self.c, None, True
        stride = strides_of(dim, c.layout, c.row_gap * (dim[3] > 1)) if name in TOKEN_TENSORS else None
        if name in (c.ragged or ()):
            stride, live = strides_of(dim, "bshd", c.row_gap * (dim[3] > 1)), c.live(name)
            sizes = np.add(c.lens(name), c.gap) * stride[2]
            ends = np.cumsum(sizes)
            starts = np.append(ends[-1] - ends if c.reverse else ends - sizes, ends[-1]).astype(c.offset_dtype)
        return Stored(self.device, dim, dtype, c.strides.get(name, stride), starts, live)

    def plain(self, name, values):
        return self.input(name, values, self.stored(name, values.shape, values.dtype))

    def result(self, name, expected, dtype, tensor=None, scale=1.0):
        return self.output(name, self.stored(name, expected.value.shape, dtype), expected, tensor, scale)

    def tokens(self, name):
        c = self.c
        dtype = {"o": c.out_dtype, "do": c.do_dtype, "stats": F32}.get(name, c.dtype)
        values = np.where(c.live(name), self.t[name] * self.t[f"scale_{name}"], np.nan).astype(dtype)
        if name in self.pools:
            pages, used = self.pools[name]
            padded = np.full((*values.shape[:2], used.shape[1] * c.page, values.shape[3]), np.nan, dtype)
            padded[:, :, : c.skv] = values
            values = np.full((len(pages) + 1, values.shape[1], c.page, values.shape[3]), np.nan, dtype)
            values[pages] = padded.reshape(*padded.shape[:2], -1, *values.shape[2:]).swapaxes(1, 2)[used]
        return self.plain(name, values)

    def of_scores(self, name, dtype):
        """A tensor that broadcasts to the scores, with NaN wherever no live score reads it."""
        values, live = self.t[name], self.c.live("q") & self.c.live("k").mT
        read = live.any(tuple(axis for axis, n in enumerate(values.shape) if n == 1), keepdims=True)
        return self.plain(name, np.where(read, values, np.nan).astype(dtype))

    def page_table(self, side):
        """Pages are shuffled, and page 1 is spare. Entries past a sequence's end name it, or no page at all."""
        c, name = self.c, f"{side}_table"
        used = np.arange(0, c.skv, c.page) < np.reshape(c.lens_kv, (-1, 1))
        pages = np.random.default_rng(ord(side)).permutation(np.setdiff1d(np.arange(used.sum() + 1), 1)[: used.sum()])
        self.pools[side] = pages, used
        table = np.resize(np.array([1, 2**30, -1], np.int32), used.shape)
        table[used] = pages
        table, used = (x[:, None, :, None] for x in (table, used))
        starts = np.append(0, np.cumsum(used.sum(2))).astype(c.offset_dtype) if c.packed_table else None
        return self.input(name, table, Stored(self.device, table.shape, np.int32, None, starts, used))

    def descales(self, *names):
        return {f"descale_{name}": 1 / self.t[f"scale_{name}"] for name in names}

    def factors(self, **values):
        return {name: self.plain(name, column(value, F32)) for name, value in values.items()}

    def options(self, backward=False):
        c, t = self.c, self.t
        prefix = "" if c.fp8 else "diagonal_band_"
        options = {"attn_scale": c.scale, f"{prefix}left_bound": c.left, f"{prefix}right_bound": c.right}
        if c.scale_in:
            scale = column(c.scale, F32)
            options["attn_scale"] = self.by_value(scale) if c.scale_in == "host" else self.plain("attn_scale", scale)
        if c.bottom_right:
            options["diagonal_alignment"] = sg.diagonal_alignment.BOTTOM_RIGHT
        if c.lens_q:
            lengths = dict(seq_len_q=column(c.lens_q), seq_len_kv=column(c.lens_kv))
            options.update({name: self.plain(name, x) for name, x in lengths.items()}, use_padding_mask=True)
        for side in c.paged:
            options.update(
                {f"paged_attention_{side}_table": self.page_table(side)}, paged_attention_max_seq_len_kv=c.skv
            )
        if c.bias:
            options["bias"] = self.of_scores("bias", c.bias_dtype)
        if c.alibi:
            options["use_alibi_mask"] = True
        if c.sink:
            options["sink_token"] = self.plain("sink", t["sink"].astype(F32))
        if c.block_mask:
            options["block_mask"] = self.plain("block_mask", t["block_mask"])
        if c.dropout_mask:
            scales = [self.by_value(column(x, F32)) for x in (1 / (1 - c.dropout), 1 - c.dropout)[: 1 + backward]]
            options["dropout"] = (self.of_scores("dropout_mask", c.bias_dtype), *scales)
        elif c.dropout:
            options["dropout"] = (c.dropout, *(self.plain(n, column(t[n], np.int64)) for n in ("seed", "offset")))
        if c.score_mod:
            mod, arrays = SCORE_MODS[c.score_mod], enumerate(t["captured"])
            captured = [self.by_value(x) if x.size == 1 else self.plain(f"captured{n}", x) for n, x in arrays]
            options["fn" if c.fp8 else "score_mod"] = lambda g, s: mod.traced(g, s, *captured)
            if backward and mod.bprop:
                options["score_mod_bprop"] = lambda g, ds: mod.bprop(g, ds, *captured)
        return options
