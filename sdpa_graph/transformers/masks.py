"""Transformers' mask interface. A model asks for its masks once, and hands them to each layer.

Ours travel as a `Description`, which says the same as the (B, 1, Sq, Skv) mask in memory linear in the tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from sdpa_graph.errors import CompileError, DeviceError
from sdpa_graph.torch import create_block_mask
from sdpa_graph.transformers.patterns import Pattern, pattern_of

_ROW_MULTIPLE = 8  # a 16-bit bias whose rows are aligned to 16 bytes is loaded fastest


class Runs(NamedTuple):
    """Runs of tokens, counted through the whole batch, row after row."""

    starts: Tensor  # (n + 1,) int64
    lengths: Tensor  # (n,) int32
    longest: int
    total: int  # of the batch's tokens


class Description(NamedTuple):
    """A mask whose last query is aligned with the last of the first `keys` keys. A static cache has more."""

    keys: int
    window: tuple[int, int]
    bias: Tensor | None = None  # (B, 1, 1, keys), of 0 and -inf
    lengths: Tensor | None = None  # (B,), of the keys
    documents: Tensor | None = None  # (B, keys): a query sees only the keys that have its label
    chunks: Tensor | None = None  # likewise
    # Says all of the above but the window: each run of queries sees only its own run of keys.
    runs: tuple[Runs, Runs] | None = None
    block_mask: Any = None  # a BlockMask that says the whole mask, as a function


class _Meaning:
    """A description, until a model computes with the mask. It may then write to it, so the real one counts."""

    def __init__(self, description: Description, build: Callable[[], Tensor]) -> None:
        self.mask: Description | Tensor = description
        self._build = build

    def real(self) -> Tensor:
        if not isinstance(self.mask, Tensor):
            self.mask = self._build()
        return self.mask


class LazyMask(Tensor):
    """Passes for the (B, 1, Sq, Skv) boolean mask, and becomes it if a model computes with it."""

    meaning: _Meaning
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, meaning: _Meaning, shape: Any, device: Any) -> Any:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.meaning = meaning
        return mask

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # as checkpointing does
            return cls(args[0].meaning, args[0].shape, args[0].device)
        args, kwargs = tree_map_only(cls, lambda x: x.meaning.real(), (args, kwargs or {}))
        return operator(*args, **kwargs)


def mask_for(batch_size: int, q_length: int, kv_length: int, **request: Any) -> Any:
    """It falls back on the dense mask, which for one query is only a row."""
    if isinstance(request.get("q_offset"), Tensor):  # a static cache advances it in place, as the layers run
        request["q_offset"] = request["q_offset"].clone()
    # With no mask, a layer falls back on its own flag, which still says causal when a decoder is run as an encoder.
    layers_know = getattr(request.get("config"), "is_causal", True)
    dense = functools.partial(masking_utils.sdpa_mask, batch_size, q_length, kv_length, **request)
    if not layers_know:
        dense = functools.partial(dense, allow_is_bidirectional_skip=False)
    description = None if q_length == 1 else _described(batch_size, q_length, kv_length, request)
    if description is None:
        return dense()
    keys, window, *restrictions = description
    plain = window == (-1, -1) or (window == (-1, 0) and keys == q_length)
    if layers_know and plain and all(x is None for x in restrictions):
        return None
    build = functools.partial(dense, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if torch.compiler.is_compiling():
        if _may_skip(request) and description.block_mask is None:
            return description
        # The model may need a real tensor. If it does not, nothing reads this one, and the compiler drops it.
        mask: Any = build()
        mask.description = description
        return mask
    return LazyMask(_Meaning(description, build), (batch_size, 1, q_length, kv_length), request.get("device", "cpu"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Where torch 2.11's compiler traces this call itself, it answers True for a plain `torch.compile` too."""
    return torch.compiler.is_exporting()


def _may_skip(request: dict[str, Any]) -> bool:
    """A model forbids leaving the mask out if it needs a real tensor, and Transformers does for packed documents."""
    return bool(request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip"))


def _described(batch: int, queries: int, keys: int, request: dict[str, Any]) -> Description | None:
    pattern = pattern_of(request, batch, queries)
    if pattern is not None and pattern.documents is None and not _may_skip(request):
        return None
    description = None if pattern is None else _as_band(pattern, batch, queries, keys, request)
    if pattern is not None and pattern.documents is None and pattern.chunks is None:
        return description
    if description is not None and description.runs is not None:
        return description
    block_mask = _block_mask(batch, queries, keys if description is None else description.keys, request)
    if description is None:
        return None if block_mask is None else Description(keys, (-1, -1), block_mask=block_mask)
    return description._replace(block_mask=block_mask)


def _block_mask(batch: int, queries: int, keys: int, request: dict[str, Any]) -> Any:
    """None for a function that cannot be traced. A compiler would stop there, so it gets only Transformers' own."""
    if _is_exporting() or (torch.compiler.is_compiling() and request.get("use_vmap", True)):
        return None
    function, device = request["mask_function"], request.get("device", "cpu")
    offsets = [request.get(name, 0) for name in ("q_offset", "kv_offset")]
    if (live := masking_utils.prepare_padding_mask(request.get("attention_mask"), keys, offsets[1])) is not None:
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(live))
    if any(isinstance(x, Tensor) or x != 0 for x in offsets):  # as tensors, so that one kernel serves every step
        tensors: list[Any] = [x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in offsets]
        function = masking_utils.add_offsets_to_mask_function(function, *tensors)
    try:
        return create_block_mask(function, batch, None, queries, keys, device)
    except (NotImplementedError, RuntimeError, TypeError, IndexError) as error:
        if isinstance(error, CompileError | DeviceError):
            raise
        return None


def _as_band(pattern: Pattern, batch: int, queries: int, keys: int, request: dict[str, Any]) -> Description | None:
    q_offset, kv_offset = request.get("q_offset", 0), request.get("kv_offset", 0)
    if isinstance(q_offset, Tensor) and is_tracing(q_offset):
        return None
    if pattern.window != (-1, -1):
        if not isinstance(q_offset, int | torch.SymInt):
            q_offset = int(q_offset)
        written = q_offset + queries - kv_offset
        if not (written == keys or (pattern.window[1] == 0 and 0 < written < keys)):
            return None
        keys = written

    description = Description(keys, pattern.window)
    if (live := request.get("attention_mask")) is not None:
        live = live[:, kv_offset : kv_offset + keys]
        description = _padded(description, pad(live, (0, keys - live.shape[1])), queries, request.get("dtype"))
    if pattern.documents is None and pattern.chunks is None:
        return description
    if keys != queries or kv_offset != 0 or pattern.window[1] != 0:
        return None
    return _partitioned(description, pattern, batch)


def _padded(description: Description, live: Tensor, queries: int, dtype: torch.dtype | None) -> Description:
    """Padding on the right becomes lengths, and on the left, runs. Both are skipped; a bias is not."""
    (batch, keys), window, runs = live.shape, description.window, None
    if not is_tracing(live):
        lengths, (earlier, later) = live.sum(1, dtype=torch.int32), (live[:, :-1], live[:, 1:])
        whole, right, left = torch.stack([live.all(), (earlier >= later).all(), (earlier <= later).all()]).tolist()
        if whole:
            return description
        if right and (keys == queries or window == (-1, -1)):  # else lengths would move the diagonal
            return description._replace(lengths=lengths)
        if left:  # every query stays, because in cross-attention the padding is not theirs
            rows = torch.arange(batch + 1, device=live.device)
            of_queries = Runs(rows * queries, torch.full_like(lengths, queries), queries, batch * queries)
            runs = of_queries, Runs(rows * keys + pad(keys - lengths, (0, 1)), lengths, keys, batch * keys)
    if not _is_exporting():  # an exported program would hold for only one remainder
        live = pad(live, (0, -keys % _ROW_MULTIPLE))
    bias = torch.zeros_like(live, dtype=dtype or torch.float32).masked_fill(~live, -torch.inf)
    return description._replace(bias=bias[:, None, None, :keys], runs=runs)


def _partitioned(description: Description, pattern: Pattern, batch: int) -> Description:
    """Adds documents or chunks to a causal mask whose queries are its keys."""
    chunks = None
    if pattern.chunks is not None:
        size, left_padding = pattern.chunks
        chunks = (torch.arange(description.keys, device=left_padding.device) - left_padding[:, None]) // size
    labels = [x.expand(batch, -1) for x in (pattern.documents, chunks) if x is not None]
    # No live query sees padding on the right. That on the left lies in chunks of its own.
    has_holes = description.bias is not None and (description.runs is None or chunks is None)
    description = description._replace(documents=pattern.documents, chunks=chunks, runs=None)
    if has_holes or is_tracing(labels[0]):
        return description
    changes = torch.stack([x[:, 1:] != x[:, :-1] for x in labels]).any(0)
    starts = pad(changes, (1, 0), value=True).flatten().nonzero()[:, 0]
    # Empty runs round the count up to a power of two, so that few plans serve all steps.
    spare = (1 << (len(starts) - 1).bit_length()) - len(starts)
    starts = pad(starts, (0, spare + 1), value=batch * description.keys)
    lengths = starts.diff().int()
    runs = Runs(starts, lengths, int(lengths.max()), batch * description.keys)
    return description._replace(runs=(runs, runs))
