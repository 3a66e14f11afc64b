"""What the public calls share: checks with torch's exception types, autocast, dropout's seed and empty tensors."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa_graph.attention_graphs import Options
from sdpa_graph.torch.execution import Inputs
from sdpa_graph.torch.operators import attention

NO_WINDOW = (-1, -1)
_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_tensor(name: str, x: Any, query: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(x).__name__}")
    if x is not query and x.device != query.device:
        raise RuntimeError(f"{name} is on {x.device}, but the query is on {query.device}")
    if x.is_nested or x.layout is not torch.strided:
        raise NotImplementedError(f"{name} is nested or sparse; varlen_attention takes sequences of different lengths")


def autocast(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if x.dtype in _TYPES and torch.is_autocast_enabled(kind) else x


def factors(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """After autocast: tensors of one supported type, on one device."""
    check_tensor("query", query, query)
    check_tensor("key", key, query)
    check_tensor("value", value, query)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if not (dtype := query.dtype) == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value are {dtype}, {key.dtype} and {value.dtype}, but need one dtype")
    if dtype not in _TYPES:
        error = NotImplementedError if dtype.is_floating_point else RuntimeError
        raise error(f"query, key and value are {dtype}, but must be float16, bfloat16 or float32")
    return query, key, value


def check_heads(heads: int, key_heads: int, value_heads: int) -> None:
    if heads and (not key_heads or not value_heads or heads % key_heads or heads % value_heads):
        raise RuntimeError(f"the key's {key_heads} heads and the value's {value_heads} must divide the query's {heads}")


def integers(name: str, x: Tensor, shape: tuple[int, ...], query: Tensor) -> Tensor:
    """As int32."""
    check_tensor(name, x, query)
    if x.dtype not in (torch.int32, torch.int64) or x.shape != shape:
        raise RuntimeError(f"{name} is {x.dtype} {list(x.shape)}, but must be int32 or int64 {list(shape)}")
    return x if x.dtype == torch.int32 else x.clamp(-1, 2**31 - 1).int()


def full_lengths(batch: int, tokens: int, query: Tensor) -> Tensor:
    return query.new_full((batch,), tokens, dtype=torch.int32)


def _number(name: str, x: Any) -> float:
    if not isinstance(x, float | int | Real) and not (isinstance(x, Tensor) and x.dim() == 0 and not x.requires_grad):
        raise TypeError(f"{name} must be a float, not {type(x).__name__}")
    return float(x)


def check_flag(name: str, x: Any) -> None:
    if x is not True and x is not False:
        raise TypeError(f"{name} must be a bool, not {type(x).__name__}")


def options(
    scale: Any, causal: bool, window: tuple[int, int], bottom_right: bool, alibi: bool, softcap: Any, dropout: Any
) -> Options:
    if scale is not None and type(scale) is not float:
        scale = _number("the scale", scale)
    if type(dropout) is not float:
        dropout = _number("dropout_p", dropout)
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout_p is {dropout}, but must be from 0 to 1")
    if type(softcap) is not float:
        softcap = _number("softcap", softcap)
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be positive and finite, or 0 for none")
    if window is not NO_WINDOW:
        if not isinstance(window, tuple | list) or len(window) != 2 or not all(isinstance(n, int) for n in window):
            raise TypeError(f"window_size must be two ints, the keys seen before and after a query's own, not {window}")
        if min(window) < -1:
            raise ValueError(f"window_size is {window}, but each side must be at least 0, or -1 for no bound")
    if not type(bottom_right) is type(alibi) is bool:
        raise TypeError("bottom_right and alibi must be bools, so ALiBi's slopes cannot be given")
    return Options(scale, window[0], 0 if causal else window[1], bottom_right, alibi, softcap, dropout)


def attend(x: Inputs, options: Options, with_lse: bool) -> tuple[Tensor, Any]:
    """Takes shapes that agree, the sinks as they were given, and no seed."""
    query, key, value = x[:3]
    if x.sinks is not None:
        check_tensor("sinks", x.sinks, query)
        if not x.sinks.is_floating_point() or x.sinks.shape != query.shape[1:2]:
            given = f"{x.sinks.dtype} {list(x.sinks.shape)}"
            raise RuntimeError(f"sinks is {given}, but must hold a float for each of the {query.shape[1]} heads")
        x = x._replace(sinks=x.sinks.float())
    if options.dropout == 1:
        output, lse = attend(x, options._replace(dropout=0.0), with_lse)
        return output * 0, lse
    if options.dropout:
        x = x._replace(seed=torch.randint(2**62, (1,), device=query.device))
    if key.numel() and value.numel():
        return attention(x, options, with_lse)
    output, lse = attention(_without_empty_dims(x), options, with_lse)
    return output[..., : value.shape[3]], lse


def _without_empty_dims(x: Inputs) -> Inputs:
    """A graph has no dim of 0, so a missing feature becomes a zero, and a missing key a hidden one."""
    query, key, value = (t if t.shape[3] else pad(t, (0, 1)) for t in x[:3])
    x = x._replace(query=query, key=key, value=value)
    if key.shape[2] or x.pages is not None:
        return x
    if x.query_lengths is None:
        x = x._replace(query_lengths=full_lengths(len(query), query.shape[2], query))
    assert x.query_lengths is not None
    return x._replace(
        key=pad(key, (0, 0, 0, 1)),
        value=pad(value, (0, 0, 0, 1)),
        mask=x.mask if x.mask is None or x.mask.shape[3] else pad(x.mask, (0, 1)),
        key_lengths=torch.zeros_like(x.query_lengths),
    )
