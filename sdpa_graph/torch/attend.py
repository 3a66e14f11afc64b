"""The step from a checked call to the operator: dropout's seed, and the edge cases that no graph takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa_graph.attention_graphs import Options
from sdpa_graph.torch.arguments import full_lengths, sinks_of
from sdpa_graph.torch.execution import Inputs
from sdpa_graph.torch.operators import attention


def attend(x: Inputs, options: Options, with_lse: bool) -> tuple[Tensor, Any]:
    """Takes shapes that agree, the sinks as they were given, and no seed."""
    query, key, value = x[:3]
    if x.sinks is not None:
        x = x._replace(sinks=sinks_of(x.sinks, query))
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
