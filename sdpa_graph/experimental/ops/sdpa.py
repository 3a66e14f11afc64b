"""cuDNN's attention operator for torch."""

import torch
from torch import Tensor

from sdpa_graph.torch import arguments
from sdpa_graph.torch.attend import attend
from sdpa_graph.torch.execution import Inputs


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    diagonal_alignment: int = 0,
    left_bound: int = -1,
    right_bound: int = -1,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    cumulative_seq_len_q: Tensor | None = None,
    cumulative_seq_len_kv: Tensor | None = None,
) -> Tensor:
    """Differentiable attention on (B, H, S, D). The band and lengths are `Graph.sdpa`'s, and -1 is no bound.

    The `cumulative_*` are ragged offsets, in elements, of tensors that are stored as (B, S, H, D). The output is packed
    as the query is.
    """
    if attn_mask is not None or dropout_p != 0:
        raise NotImplementedError("this operator has no mask or dropout; sdpa_graph.torch's has both")
    query, key, value = arguments.factors(query, key, value)
    q, k, v = query.shape, key.shape, value.shape
    arguments.check_four_dims(q, k, v, ValueError)
    if q[1] != k[1] and not enable_gqa:
        raise ValueError(f"the query has {q[1]} heads and the key {k[1]}; set enable_gqa=True")
    arguments.check_heads(q[1], k[1], v[1])
    if int(diagonal_alignment) not in (0, 1):
        raise ValueError(f"diagonal_alignment is {diagonal_alignment}, but must be 0 (top left) or 1 (bottom right)")
    if not (isinstance(left_bound, int) and isinstance(right_bound, int)):
        raise TypeError(f"left_bound is {left_bound!r} and right_bound {right_bound!r}, but each must be an int")
    if left_bound == 0:
        raise RuntimeError("left_bound counts the query's own key, so it must be at least 1, or -1 for no bound")
    window = max(left_bound - 1, -1), 0 if is_causal and right_bound < 0 else max(right_bound, -1)
    options = arguments.options(scale, False, window, int(diagonal_alignment) == 1, False, 0.0, 0.0)

    x = Inputs(query, key, value)
    if any(t is not None for t in (seq_len_q, seq_len_kv, cumulative_seq_len_q, cumulative_seq_len_kv)):
        (query,), query_starts, query_lengths = _side("q", (query,), seq_len_q, cumulative_seq_len_q)
        (key, value), key_starts, key_lengths = _side("kv", (key, value), seq_len_kv, cumulative_seq_len_kv)
        sequences = query_lengths, key_lengths, query_starts, key_starts
        x = Inputs(query, key, value, None, None, None, *sequences, None, max(q[2], 1), max(k[2], 1))
    output, _ = attend(x, options, with_lse=False)
    if cumulative_seq_len_q is None:
        return output
    return output.transpose(1, 2).reshape(q[0], q[2], q[1], v[3]).transpose(1, 2)


def _side(
    side: str, tensors: tuple[Tensor, ...], lengths: Tensor | None, offsets: Tensor | None
) -> tuple[tuple[Tensor, ...], Tensor | None, Tensor]:
    """The tensors, as a batch of 1 if they are packed, and their sequences' starts and lengths."""
    first = tensors[0]
    batch, heads, tokens, features = first.shape
    if lengths is not None:
        arguments.check_tensor(f"seq_len_{side}", lengths, first)
        lengths = arguments.integers(f"seq_len_{side}", lengths.flatten(), (batch,), first)
    if offsets is None:
        return tensors, None, arguments.full_lengths(batch, tokens, first) if lengths is None else lengths

    name, total = f"cumulative_seq_len_{side}", batch * tokens
    arguments.check_tensor(name, offsets, first)
    arguments.integers(name, offsets.flatten(), (batch + 1,), first)
    if not all(x.transpose(1, 2).is_contiguous() and x.shape[1] * x.shape[3] == heads * features for x in tensors):
        raise ValueError(f"{name} needs tensors that are stored densely as (B, S, H, D), with the same H·D")
    starts = (offsets.flatten().long() // max(heads * features, 1)).clamp(0, total)
    lengths = starts.diff() if lengths is None else torch.minimum(lengths, total - starts[:-1])
    packed = tuple(x.transpose(1, 2).flatten(0, 1).transpose(0, 1).unsqueeze(0) for x in tensors)
    return packed, starts, lengths.int()
