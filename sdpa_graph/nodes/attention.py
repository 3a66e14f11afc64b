"""What forward and backward attention share: options, and the checks and lowering of their common ports."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from sdpa_graph.errors import cudnnGraphNotSupportedError
from sdpa_graph.limits import MAX_DIM, MAX_INT64
from sdpa_graph.nodes.node import Options
from sdpa_graph.nodes.ports import FLOAT, INDEX, Ports, Types
from sdpa_graph.problems.attention import MASK_BLOCK, Attention, Band, Fp8Inputs, Lengths, MaskDropout, RandomDropout
from sdpa_graph.problems.dtypes import FP8, SIXTEEN_BIT, DataType
from sdpa_graph.problems.expression import Expression
from sdpa_graph.problems.layout import Extents
from sdpa_graph.problems.operand import Operand, Scalar

Bound = Annotated[int, Field(strict=True, ge=-MAX_INT64, le=MAX_INT64)] | None
REAL = SIXTEEN_BIT | {DataType.FLOAT}
SHARED_INPUTS = (
    *("Attn_scale", "Bias", "SEQ_LEN_Q", "SEQ_LEN_KV", "Seed", "Offset", "Dropout_mask", "Dropout_scale"),
    *("Block_mask", "SINK_TOKEN"),
)
FP8_INPUTS = ("Descale_Q", "Descale_K", "Descale_V", "Descale_S", "Scale_S")
ONE = (1, 1, 1, 1)
_INT32 = (DataType.INT32,)
_FLOAT32_MAX = 3.4028234663852886e38
_BLOCKS_PER_BYTE = 8


class AttentionOptions(Options):
    attn_scale_value: float = 1.0  # unless the scale is a tensor
    alibi_mask: bool = False
    padding_mask: bool = False
    diagonal_alignment: Literal["TOP_LEFT", "BOTTOM_RIGHT"] = "TOP_LEFT"
    left_bound: Bound = None
    right_bound: Bound = None
    dropout_probability: float | None = None


class Factors(NamedTuple):
    """Q, K and V, checked against each other."""

    q: Operand
    k: Operand
    v: Operand
    k_table: Operand | None
    v_table: Operand | None
    seq_kv: int

    @property
    def scores(self) -> Extents:
        return (*self.q.dim[:3], self.seq_kv)

    @property
    def o_dim(self) -> Extents:
        return (*self.q.dim[:3], self.v.dim[3])

    @property
    def stats_dim(self) -> Extents:
        return (*self.q.dim[:3], 1)


def result_types(fp8: bool) -> Types:
    return REAL | FP8 if fp8 else REAL


def _four_dims(ports: Ports, port: str, operand: Operand) -> Operand:
    if len(operand.dim) != 4:
        ports.fail(f"{ports.label(port)} has dims {list(operand.dim)}, but needs four: (batch, head, token, feature)")
    return operand


def _table(ports: Ports, port: str, batch: int) -> Operand | None:
    if port not in ports:
        return None
    table = _four_dims(ports, port, ports.input(port, _INT32, ragged=True))
    ports.expect(port, table, (batch, 1, table.dim[2], 1))
    return table


def _key_count(ports: Ports, sides: dict[str, tuple[Operand, Operand | None]], declared: int | None) -> int:
    """Skv: K's if nothing is paged, and else the first that is stated."""
    capacities = {port: x.dim[2] * (table.dim[2] if table else 1) for port, (x, table) in sides.items()}
    unpaged = [x.dim[2] for x, table in sides.values() if not table]
    if len(unpaged) == len(sides):
        return unpaged[0]
    if "SEQ_LEN_Q" not in ports or "SEQ_LEN_KV" not in ports:
        ports.unsupported("a paged K or V needs seq_len_q and seq_len_kv")
    stated = [declared] if declared is not None else unpaged
    if (bias := ports.optional("Bias")) and bias.dim[-1] > 1:
        stated.append(bias.dim[-1])
    if dump := ports.node.outputs.get("RNG_DUMP"):
        stated += dump._dim[-1:]
    count = stated[0] if stated else min(capacities.values())
    for port, capacity in capacities.items():
        if not 1 <= count <= min(capacity, MAX_DIM):
            ports.fail(f"there are {count} keys, but {ports.label(port)} holds from 1 to {min(capacity, MAX_DIM)}")
    return count


def factors(ports: Ports, fp8: bool, max_seq_len_kv: int | None = None) -> Factors:
    q, k, v = (_four_dims(ports, port, ports.input(port, ragged=True)) for port in "QKV")
    batch, heads, _, features = q.dim
    sides = {"K": (k, _table(ports, "Page_table_K", batch)), "V": (v, _table(ports, "Page_table_V", batch))}
    seq_kv = _key_count(ports, sides, max_seq_len_kv)
    paged = "Page_table_K" in ports or "Page_table_V" in ports
    for port, (x, table) in sides.items():
        if table and x.ragged_offset:
            ports.unsupported(f"{ports.label(port)} is both paged and ragged; give the offsets to its table")
        tokens = x.dim[2] if paged else seq_kv
        ports.expect(port, x, (x.dim[0] if table else batch, x.dim[1], tokens, features if port == "K" else x.dim[3]))
        if heads % x.dim[1]:
            divisors = ", ".join(str(n) for n in range(1, min(heads, 1024) + 1) if heads % n == 0)
            ports.unsupported(
                f"{ports.label(port)} has {x.dim[1]} heads, which does not divide Q's {heads}; use {divisors}"
            )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (FP8 if fp8 else REAL):
        rule = "FP8_E4M3 or all FP8_E5M2" if fp8 else "HALF, all BFLOAT16 or all FLOAT (FP8 has sdpa_fp8)"
        ports.unsupported(f"Q, K and V are {q.dtype.name}, {k.dtype.name} and {v.dtype.name}, but must be all {rule}")
    return Factors(q, k, v, sides["K"][1], sides["V"][1], seq_kv)


def _scale(ports: Ports, options: AttentionOptions) -> Scalar:
    scale = ports.scalar("Attn_scale") if "Attn_scale" in ports else options.attn_scale_value
    if isinstance(scale, Operand):
        return scale
    if math.isnan(scale) or abs(scale) > _FLOAT32_MAX:
        ports.fail(f"attn_scale is {scale}, but must be finite in fp32")
    return float(scale)


def _band(ports: Ports, options: AttentionOptions, scores: Extents) -> Band:
    left, right = options.left_bound, options.right_bound
    if left is not None and left <= 0:
        ports.fail(f"the band's left bound, or window, is {left}, but must be at least 1", RuntimeError)
    if right is not None and right < 0:
        ports.fail(f"the band's right bound is {right}, but must be at least 0", RuntimeError)
    widest = max(scores[2:])  # a larger bound masks the same: nothing
    aligned = options.diagonal_alignment == "BOTTOM_RIGHT" and (options.alibi_mask or (left, right) != (None, None))
    return Band(left and min(left, widest), right and min(right, widest), aligned)


def _lengths(ports: Ports, options: AttentionOptions, batch: int) -> Lengths | None:
    q, kv = (ports.optional(port, _INT32, (batch, 1, 1, 1)) for port in ("SEQ_LEN_Q", "SEQ_LEN_KV"))
    node = ports.node
    tensors = (node.inputs | node.outputs).items()
    ragged = [port for port, tensor in tensors if tensor._ragged_offset and not port.startswith("Page_table")]
    if options.padding_mask and not (q and kv):
        ports.fail("use_padding_mask needs both seq_len_q and seq_len_kv")
    if not options.padding_mask and "score_mod" not in node.traces:
        if q or kv:
            ports.fail("seq_len_q and seq_len_kv mask nothing by themselves; set use_padding_mask=True")
        if ragged:
            message = f"{ports.label(ragged[0])} is ragged, which needs use_padding_mask=True and both lengths"
            ports.fail(message, cudnnGraphNotSupportedError)
    # A ragged tensor has no rows past its length, so there the lengths hold even if a score_mod does the masking.
    return Lengths(q, kv) if q and kv and (options.padding_mask or ragged) else None


def _dropout(
    ports: Ports, options: AttentionOptions, scores: Extents, dumped: bool
) -> RandomDropout | MaskDropout | None:
    if (p := options.dropout_probability) is not None:
        if not 0 <= p < 1:
            ports.fail(f"the dropout probability is {p}, but must be at least 0 and below 1")
        dropout = RandomDropout(p, ports.scalar("Seed", INDEX), ports.scalar("Offset", INDEX))
        return dropout if p or dumped else None
    if mask := ports.optional("Dropout_mask"):
        ports.expect_broadcast("Dropout_mask", mask, scores)
        if dumped:
            ports.fail("rng_dump records random dropout, but this dropout is a given mask")
        if "Dropout_scale_inv" in ports:
            ports.scalar("Dropout_scale_inv")
        return MaskDropout(mask, ports.scalar("Dropout_scale"))
    return RandomDropout(0.0, 0, 0) if dumped else None


def lower_attention(
    ports: Ports,
    options: AttentionOptions,
    qkv: Factors,
    o: Operand,
    stats: Operand | None,
    score_mod: Expression | None,
    fp8: bool,
) -> Attention:
    batch, heads, seq_q, seq_kv = scores = qkv.scores
    bias = ports.optional("Bias")
    if bias and bias.dtype == DataType.BOOLEAN:
        ports.unsupported(f"{ports.label('Bias')} is BOOLEAN; use a float bias of 0 and -inf, or a score_mod")
    ports.expect_broadcast("Bias", bias, scores)
    blocks = (batch, heads, -(-seq_q // MASK_BLOCK), -(-seq_kv // (MASK_BLOCK * _BLOCKS_PER_BYTE)))
    rng_dump = ports.wanted("RNG_DUMP", scores)
    return Attention(
        q=qkv.q,
        k=qkv.k,
        v=qkv.v,
        o=o,
        stats=stats,
        seq_kv=seq_kv,
        scale=_scale(ports, options),
        band=_band(ports, options, scores),
        lengths=_lengths(ports, options, batch),
        k_table=qkv.k_table,
        v_table=qkv.v_table,
        bias=bias,
        alibi=options.alibi_mask,
        block_mask=ports.optional("Block_mask", (DataType.UINT8,), blocks),
        sink=ports.optional("SINK_TOKEN", FLOAT, (1, heads, 1, 1)),
        score_mod=score_mod,
        dropout=_dropout(ports, options, scores, rng_dump is not None),
        rng_dump=rng_dump,
        fp8=Fp8Inputs(*(ports.scalar(port, FLOAT) for port in FP8_INPUTS)) if fp8 else None,
    )


def amax(ports: Ports, port: str) -> Operand | None:
    declared = ports.node.outputs[port]._dim if port in ports else ()
    return ports.wanted(port, (1,) * len(declared) or ONE)
