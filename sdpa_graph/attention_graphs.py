"""The attention graphs that the framework integrations run, declared through the public API alone."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sdpa_graph as sg

# UIDs. The ragged offsets of a tensor have the UID OFFSETS + its own.
Q, K, V, O, STATS, BIAS, MASK, SINKS, SEED, LEN_Q, LEN_KV, PAGES, DO, DQ, DK, DV, DBIAS, DSINKS = range(1, 19)  # noqa: E741
OFFSETS = 100

PLANS = sg.PlanCache(maxsize=1024)


class Layout(NamedTuple):
    dim: Sequence[int]
    stride: Sequence[int]
    dtype: Any
    alignment: int = 16


class Options(NamedTuple):
    scale: float | None = None  # None is 1/√D
    before: int = -1  # how many keys before its own a query sees; -1 is all
    after: int = -1
    bottom_right: bool = False
    alibi: bool = False
    softcap: float = 0.0  # 0 is none
    dropout: float = 0.0


@functools.cache
def handle_for(device: str, stream: int) -> int:
    """One for each stream, so that no thread changes another's."""
    handle = sg.create_handle(device)
    sg.set_stream(handle, stream)
    return handle


def declare(layouts: Mapping[int, Layout], options: Options, handle: int, **backward_options: Any) -> sg.Graph:
    """The backward graph if there is a dO, and else the forward one. A feature is on if its tensor is there."""
    graph = sg.pygraph(handle=handle)
    results = (DQ, DK, DV) if DO in layouts else (O, STATS)
    tensors = {uid: graph.tensor(*x[:3], uid=uid) for uid, x in layouts.items() if uid not in results}
    arguments = _arguments(graph, tensors, options)
    if DO in layouts:
        arguments |= {"o": tensors[O], "dO": tensors[DO], "stats": tensors[STATS]} | backward_options
        made = graph.sdpa_backward(**arguments, dBias=tensors.get(DBIAS), dSink_token=tensors.get(DSINKS))
    else:
        if table := tensors.get(PAGES):
            arguments |= {"paged_attention_k_table": table, "paged_attention_v_table": table}
        made = graph.sdpa(**arguments, generate_stats=STATS in layouts)
    for uid, result in zip(results, made, strict=True):
        if layout := layouts.get(uid):
            result.set_uid(uid).set_output(True).set_data_type(layout.dtype)
            tensors[uid] = result.set_dim(layout.dim).set_stride(layout.stride)
    for uid, tensor in tensors.items():
        tensor.set_alignment(layouts[uid].alignment)
        if offsets := tensors.get(OFFSETS + uid):
            tensor.set_ragged_offset(offsets)
    return graph


def _arguments(graph: sg.Graph, tensors: Mapping[int, sg.tensor], options: Options) -> dict[str, Any]:
    """Those that both directions take."""
    scale = tensors[Q].get_dim()[3] ** -0.5 if options.scale is None else options.scale
    mask, cap, alignment = tensors.get(MASK), options.softcap, sg.diagonal_alignment

    def score_mod(graph: sg.Graph, score: sg.tensor) -> sg.tensor:
        if cap:  # attn_scale has divided by it
            score = graph.mul(graph.tanh(score), graph.tensor_scalar(cap, sg.scalar_type.RUNTIME_PARAM))
        if mask:
            score = graph.binary_select(score, graph.tensor_scalar(-math.inf, sg.scalar_type.COMPILE_TIME_CONST), mask)
        return score

    dropout = None
    if options.dropout:
        dropout = (options.dropout, tensors[SEED], graph.tensor_scalar(0, sg.scalar_type.RUNTIME_PARAM))
    return {
        "q": tensors[Q],
        "k": tensors[K],
        "v": tensors[V],
        "attn_scale": scale / cap if cap else scale,
        "score_mod": score_mod if cap or mask else None,
        "bias": tensors.get(BIAS),
        "use_alibi_mask": options.alibi,
        "sink_token": tensors.get(SINKS),
        "use_padding_mask": LEN_Q in tensors,
        "seq_len_q": tensors.get(LEN_Q),
        "seq_len_kv": tensors.get(LEN_KV),
        "diagonal_alignment": alignment.BOTTOM_RIGHT if options.bottom_right else alignment.TOP_LEFT,
        "diagonal_band_left_bound": options.before + 1 if options.before >= 0 else None,
        "diagonal_band_right_bound": options.after if options.after >= 0 else None,
        "dropout": dropout,
    }
