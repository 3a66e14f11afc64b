"""Packed sequences and paged caches, with FlashAttention's layouts and arguments."""

from numbers import Integral
from typing import Any

from torch import SymInt, Tensor

from sdpa_graph.torch import arguments
from sdpa_graph.torch.arguments import NO_WINDOW
from sdpa_graph.torch.attend import attend
from sdpa_graph.torch.execution import Inputs


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    *,
    alibi: bool = False,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of the sequences that (tokens, heads, features) tensors hold end to end.

    Sequence b is the tokens from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, and none is longer than `max_seqlen`. Its
    last query is aligned with its last key. The log-sum-exp is (heads, tokens).
    """
    q, k, v = _factors(q, k, v, ("tokens", "heads", "features"))
    arguments.check_flag("causal", causal)
    options = arguments.options(softmax_scale, causal, window_size, True, alibi, softcap, dropout_p)
    arguments.check_tensor("cu_seqlens_q", cu_seqlens_q, q)
    shape = (max(cu_seqlens_q.numel(), 1),)
    query_starts, query_lengths = _sequences("cu_seqlens_q", cu_seqlens_q, shape, q)
    key_starts, key_lengths = query_starts, query_lengths
    if cu_seqlens_k is not cu_seqlens_q or k.shape[0] != q.shape[0]:
        key_starts, key_lengths = _sequences("cu_seqlens_k", cu_seqlens_k, shape, k)
    inputs = Inputs(
        q.transpose(0, 1).unsqueeze(0),
        k.transpose(0, 1).unsqueeze(0),
        v.transpose(0, 1).unsqueeze(0),
        sinks=sinks,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        query_starts=query_starts,
        key_starts=key_starts,
        longest_query=_longest("max_seqlen_q", max_seqlen_q, q),
        longest_key=_longest("max_seqlen_k", max_seqlen_k, k),
    )
    output, lse = attend(inputs, options, return_lse)
    output = output.squeeze(0).transpose(0, 1)
    return (output, lse.squeeze(0)) if return_lse else output


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    *,
    alibi: bool = False,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention from (batch, tokens, heads, features) to caches of (pages, page size, heads, features). No gradient.

    Sequence b has `cache_seqlens[b]` keys, the queries' own included, in the pages that `block_table[b]` lists. Its
    last query is aligned with its last key. The log-sum-exp is (batch, heads, tokens).
    """
    q, k_cache, v_cache = _factors(q, k_cache, v_cache, ("batch or pages", "tokens", "heads", "features"))
    arguments.check_flag("causal", causal)
    options = arguments.options(softmax_scale, causal, window_size, True, alibi, softcap, 0.0)
    arguments.check_tensor("block_table", block_table, q)
    batch, width = q.shape[0], block_table.shape[-1] if block_table.dim() else 1
    inputs = Inputs(
        q.transpose(1, 2),
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        sinks=sinks,
        query_lengths=arguments.full_lengths(batch, q.shape[1], q),
        key_lengths=arguments.integers("cache_seqlens", cache_seqlens, (batch,), q),
        pages=arguments.integers("block_table", block_table, (batch, width), q),
    )
    if not (width and k_cache.shape[0] and k_cache.shape[1]):  # there is no key, and a graph cannot have no pages
        key, value = (x.new_empty(batch, x.shape[2], 0, x.shape[3]) for x in (k_cache, v_cache))
        inputs = inputs._replace(key=key, value=value, pages=None)
    output, lse = attend(inputs, options, return_lse)
    return (output.transpose(1, 2), lse) if return_lse else output.transpose(1, 2)


def _factors(q: Tensor, k: Tensor, v: Tensor, dims: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = arguments.factors(q, k, v)
    if not q.dim() == k.dim() == v.dim() == len(dims) or q.shape[-1] != k.shape[-1] or k.shape[:-2] != v.shape[:-2]:
        rule = f"each must be ({', '.join(dims)}), with as many features in q as in k, and as many tokens in k as in v"
        raise RuntimeError(f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, but {rule}")
    arguments.check_heads(q.shape[-2], k.shape[-2], v.shape[-2])
    return q, k, v


def _sequences(name: str, bounds: Tensor, shape: tuple[int], x: Tensor) -> tuple[Tensor, Tensor]:
    """Starts and lengths. Reading them would wait for the device, so they are clamped to keep the kernels inside x."""
    bounds = arguments.integers(name, bounds, shape, x).clamp(0, x.shape[0])
    return bounds.long(), bounds.diff()


def _longest(name: str, bound: Any, x: Tensor) -> int:
    if isinstance(bound, Tensor):
        bound = int(bound)
    if not isinstance(bound, int | Integral | SymInt):
        raise TypeError(f"{name} must be an int, not {type(bound).__name__}")
    if bound < 0:
        raise ValueError(f"{name} is {bound}, but may not be negative")
    return max(min(bound, x.shape[0]), 1)  # type: ignore[return-value]
