"""Runs attention on torch's tensors: allocates the results, finds the plan, and queues it on the current stream."""

import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import sdpa_graph as sg
from sdpa_graph import attention_graphs as uid
from sdpa_graph.attention_graphs import PLANS, Layout, Options, declare, handle_for

ALIGNMENT = 16
_QUERY_ROWS = (uid.Q, uid.O, uid.STATS, uid.DO, uid.DQ)
_KEY_ROWS = (uid.K, uid.V, uid.DK, uid.DV)
_GRADIENTS = (uid.DQ, uid.DK, uid.DV, uid.DBIAS, uid.DSINKS)
# Which of a graph's four axes a tensor's dims are, where they are not the first.
_AXES = {uid.SINKS: (1,), uid.DSINKS: (1,), uid.PAGES: (0, 2)}

_Strided = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Inputs(NamedTuple):
    """A side that has `starts` is packed: its tensors have a batch of 1, which holds every sequence's tokens."""

    query: Tensor  # (B, H, S, D), as are the key and value; with `pages`, those are (pages, H, page size, D)
    key: Tensor
    value: Tensor
    mask: Tensor | None = None  # four dims; boolean or added
    sinks: Tensor | None = None  # (H,) float32
    seed: Tensor | None = None  # (1,) int64
    query_lengths: Tensor | None = None  # (B,) int32; both or neither
    key_lengths: Tensor | None = None
    query_starts: Tensor | None = None  # (B + 1,) int64, in tokens
    key_starts: Tensor | None = None
    pages: Tensor | None = None  # (B, n) int32
    longest_query: int = 0  # of a packed side
    longest_key: int = 0


def output_layout(shape: Sequence[int], stride: Sequence[int], width: int) -> _Strided:
    """Dense, and token-major if the given layout is, so that a model's transpose back is a view."""
    (batch, heads, tokens, _), (_, head_step, token_step, _) = shape, stride
    head_step, token_step = (width, heads * width) if head_step < token_step else (tokens * width, width)
    return (batch, heads, tokens, width), (heads * tokens * width, head_step, token_step, 1)


def lse_layout(shape: Sequence[int]) -> _Strided:
    batch, heads, tokens, _ = shape
    return (batch, heads, tokens), (heads * tokens, tokens, 1)


def _rows_like(x: Tensor) -> Tensor:
    shape = x.shape
    return x.new_empty_strided(*output_layout(shape, x.stride(), shape[3]))


def allocate_results(x: Inputs, with_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    query, shape = x.query, x.query.shape
    output = query.new_empty_strided(*output_layout(shape, query.stride(), x.value.shape[3]))
    return output, query.new_empty_strided(*lse_layout(shape), dtype=torch.float32) if with_lse else None


def allocate_gradients(x: Inputs, of_mask: bool) -> list[Tensor | None]:
    """Those of the first five inputs."""
    query, key, value, mask, sinks = x[:5]
    return [
        _rows_like(query),
        _rows_like(key),
        _rows_like(value),
        mask.new_empty(mask.shape) if of_mask and mask is not None else None,
        None if sinks is None else sinks.new_empty(sinks.shape),
    ]


def forward(x: Inputs, options: Options, with_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    output, lse = allocate_results(x, with_lse)
    if x.query_starts is not None:  # no kernel writes the tokens outside every sequence
        output.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
    if _has_work(x):
        _run(x, {}, {uid.O: output} if lse is None else {uid.O: output, uid.STATS: lse}, options)
    return output, lse


def backward(
    gradient: Tensor, output: Tensor, lse: Tensor, x: Inputs, options: Options, of_mask: bool = False
) -> list[Tensor | None]:
    if not _has_aligned_rows(gradient):  # such as the broadcast gradient of a sum, which the fast kernels cannot read
        gradient = _rows_like(output).copy_(gradient)
    gradients, has_work = allocate_gradients(x, of_mask), _has_work(x)
    results = {number: result for number, result in zip(_GRADIENTS, gradients, strict=True) if result is not None}
    if x.query_lengths is not None or not has_work:
        starts = {uid.DQ: x.query_starts, uid.DK: x.key_starts, uid.DV: x.key_starts}
        for number, result in results.items():
            if starts.get(number) is not None or not has_work:
                result.zero_()
    if has_work:
        given = {uid.DO: gradient, uid.O: output, uid.STATS: lse}
        _run(x, given, results, options, torch.are_deterministic_algorithms_enabled())
    return gradients


def _has_work(x: Inputs) -> bool:
    return x.query.numel() > 0 and (x.query_lengths is None or x.query_lengths.numel() > 0)


def alignment_of(address: int) -> int:
    return math.gcd(address, ALIGNMENT)


def _has_aligned_rows(x: Tensor) -> bool:
    batch, head, token, feature = x.stride()
    misaligned = ((batch | head | token) * x.itemsize | x.data_ptr()) % ALIGNMENT
    return (feature == 1 and not misaligned) or x.is_contiguous()


def _run(
    x: Inputs, given: dict[int, Tensor], results: dict[int, Tensor], options: Options, deterministic: bool = False
) -> None:
    """`given` has the inputs that `x` has not. The inputs settle the results' layouts, so the key leaves those out."""
    query, given[uid.K], given[uid.V], mask, sinks, seed, lengths = x[:7]
    given[uid.Q] = query
    if mask is not None:
        given[uid.MASK if mask.dtype is torch.bool else uid.BIAS] = mask
    if sinks is not None or seed is not None or lengths is not None:
        extras = {uid.SINKS: sinks, uid.SEED: seed, uid.LEN_Q: lengths, uid.LEN_KV: x.key_lengths, uid.PAGES: x.pages}
        given |= {number: tensor for number, tensor in extras.items() if tensor is not None}
        given |= _offsets(given | results, _QUERY_ROWS, x.query_starts)
        given |= _offsets(given | results, _KEY_ROWS, x.key_starts)

    pack, key = {}, [options, deterministic, x.longest_query, x.longest_key, *results]
    for number, tensor in given.items():
        pack[number] = address = tensor.data_ptr()
        key += (number, tensor.shape, tensor.stride(), tensor.dtype, address % ALIGNMENT)
    for number, tensor in results.items():
        pack[number] = tensor.data_ptr()
    launch(tuple(key), lambda handle: _declare(x, given | results, options, deterministic, handle), pack, query)


def launch(key: Hashable, graph_for: Callable[[int], sg.Graph], pack: dict[int, int], query: Tensor) -> None:
    """Runs the graph for a handle, which `key` must settle, on the query's current stream."""
    index = query.get_device()
    # The public call, torch.cuda.current_stream(), makes an object each time.
    handle = _handle(index, torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0)
    graph = PLANS.lookup(key, lambda: graph_for(handle), handle)
    size = graph.get_workspace_size()
    # The allocator reuses this only for later work on the same stream, so it may be dropped at once.
    workspace = query.new_empty_strided((size,), (1,), dtype=torch.uint8) if size else None
    graph.execute(pack, None if workspace is None else workspace.data_ptr(), handle)


def _offsets(tensors: dict[int, Tensor], numbers: tuple[int, ...], starts: Tensor | None) -> dict[int, Tensor]:
    if starts is None:
        return {}
    steps = {number: tensors[number].stride(2) for number in numbers if number in tensors}
    by_step = {step: starts if step == 1 else starts * step for step in set(steps.values())}
    return {uid.OFFSETS + number: by_step[step] for number, step in steps.items()}


@functools.cache
def _handle(index: int, stream: int) -> int:
    if index >= 0:
        return handle_for(f"{'hip' if torch.version.hip else 'cuda'}:{index}", stream)
    named = os.environ.get("SDPA_GRAPH_DEVICE", "")
    return handle_for(named if named.startswith("emulate") else "cpu", stream)


def _declare(x: Inputs, tensors: dict[int, Tensor], options: Options, deterministic: bool, handle: int) -> sg.Graph:
    layouts = {}
    for number, tensor in tensors.items():
        dim, stride = [1] * 4, [1] * 4
        for axis, size, step in zip(_AXES.get(number, range(4)), tensor.shape, tensor.stride(), strict=False):
            dim[axis], stride[axis] = size, step
        if (offsets := tensors.get(uid.OFFSETS + number)) is not None:
            dim[0], dim[2] = len(offsets) - 1, x.longest_query if number in _QUERY_ROWS else x.longest_key
        layouts[number] = Layout(dim, stride, tensor.dtype, alignment_of(tensor.data_ptr()))
    totals = {"max_total_seq_len_q": x.query.shape[2], "max_total_seq_len_kv": x.key.shape[2]}  # count only if packed
    return declare(layouts, options, handle, use_deterministic_algorithm=deterministic, **totals)
