"""The short way for the commonest call: an eager one, with no tensor but the query, key and value.

For a small problem the host's time is all that counts, so what the layouts settle is worked out once and remembered.
The checks are the caller's, and none is left out.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import sdpa_graph as sg
from sdpa_graph import attention_graphs as uid
from sdpa_graph.attention_graphs import Layout, Options, declare
from sdpa_graph.torch import execution, operators
from sdpa_graph.torch.execution import ALIGNMENT

_Placed = tuple[torch.Size, tuple[int, ...], int]  # a shape, its strides, and the address modulo ALIGNMENT


def can_run(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For tensors of four dims whose shapes agree, so that the key is empty only if one of the others is."""
    return operators.is_eager((query, key, value)) and query.numel() > 0 and value.numel() > 0


def attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    if operators.is_recorded(query.requires_grad or key.requires_grad or value.requires_grad):
        return _record(query, key, value, options)  # type: ignore[no-any-return]
    return _forward(query, key, value, options, False)[0]


class _Call:
    """The results' layouts and the graph. It is that graph's key in the plan cache, by identity."""

    def __init__(self, options: Options, with_lse: bool, dtype: torch.dtype, q: _Placed, k: _Placed, v: _Placed):
        (shape, stride, _), width = q, v[0][3]
        self.output, self.lse = execution.output_layout(shape, stride, width), execution.lse_layout(shape)
        self._options, self._layouts = options, {uid.O: Layout(*self.output, dtype)}
        for number, (dim, steps, address) in {uid.Q: q, uid.K: k, uid.V: v}.items():
            self._layouts[number] = Layout(dim, steps, dtype, execution.alignment_of(address))
        if with_lse:
            self._layouts[uid.STATS] = Layout((*self.lse[0], 1), (*self.lse[1], 1), torch.float32)

    def declare(self, handle: int) -> sg.Graph:
        return declare(self._layouts, self._options, handle)


_remembered_call = functools.lru_cache(maxsize=1024)(_Call)


def _forward(query: Tensor, key: Tensor, value: Tensor, options: Options, with_lse: bool) -> tuple[Tensor, Any]:
    q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
    call = _remembered_call(
        options,
        with_lse,
        query.dtype,
        (query.shape, query.stride(), q % ALIGNMENT),
        (key.shape, key.stride(), k % ALIGNMENT),
        (value.shape, value.stride(), v % ALIGNMENT),
    )
    output, lse = query.new_empty_strided(*call.output), None
    pack = {uid.Q: q, uid.K: k, uid.V: v, uid.O: output.data_ptr()}
    if with_lse:
        lse = query.new_empty_strided(*call.lse, dtype=torch.float32)
        pack[uid.STATS] = lse.data_ptr()
    execution.launch(call, call.declare, pack, query)
    return output, lse


class _BareAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        output, lse = _forward(query, key, value, options, True)
        operators.save(ctx, (output, lse, query, key, value), options)
        return output

    backward = staticmethod(operators.differentiate)


_record = operators.eager_apply(_BareAttention)
