"""Remembers which config was measured fastest, for each chip and class of problem."""

import dataclasses
import os
import time
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from sdpa_graph.backends.cache_folder import cache_folder, publish
from sdpa_graph.backends.device import Target
from sdpa_graph.engines.registry import allowed_engines
from sdpa_graph.problems import Problem
from sdpa_graph.problems.attention import Attention, Band
from sdpa_graph.problems.layout import strides_like
from sdpa_graph.problems.matmul import Matmul
from sdpa_graph.problems.operand import Operand
from sdpa_graph.stored import Stored

_FOLDER = "tuning-v1"


class _Result(Stored):
    FORMAT = "tuning_result"
    config: str


def _bucket(size: int) -> int:
    """Sizes that round up to one power of two."""
    return (size - 1).bit_length()


def _exact_part(record: Any) -> Any:
    """What must be equal, not only alike."""
    if isinstance(record, Attention):
        return record.dim_qk, record.dim_v
    return isinstance(record, Matmul) and record.dtype


def _class_of(value: Any) -> Any:
    """What speed depends on: types, features, axis orders and rough sizes, but no UID and no float."""
    if isinstance(value, Operand):
        order = sorted(range(len(value.dim)), key=strides_like(value, (2,) * len(value.dim)).__getitem__)
        return value.dtype.name, [_bucket(n) for n in value.dim], order, value.ragged_offset is not None
    if isinstance(value, Band):
        return [bound and 1 + _bucket(bound) for bound in (value.left, value.right)], value.bottom_right
    if isinstance(value, tuple):
        return [_class_of(item) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {name: getattr(value, name) for name in value.__match_args__}  # type: ignore[union-attr]
        classes = {name: _class_of(x) for name, x in fields.items() if x is not None}
        return type(value).__name__, _exact_part(value), classes
    if type(value) is int:
        return _bucket(value)
    return None if isinstance(value, float) else value


@lru_cache(maxsize=1)
def _readable_folder(setting: str | None, second: int) -> Path | None:
    """Asked at most once a second, since finding the folder and looking for it can take a third of a build."""
    folder = cache_folder() / _FOLDER
    return folder if os.access(folder, os.R_OK) else None


def _path(folder: Path, problem: Problem, target: Target) -> Path:
    chip = target.kind, target.chip, target.multiprocessors
    rivals = [engine.name for engine in allowed_engines()]
    return folder / f"{xxhash.xxh3_128_hexdigest(repr((chip, rivals, _class_of(problem))).encode())}.json"


def recall(problem: Problem, target: Target) -> str | None:
    """The config's name. A result that is missing or damaged is no result."""
    if not (folder := _readable_folder(os.environ.get("SDPA_GRAPH_CACHE_DIR"), int(time.monotonic()))):
        return None
    try:
        return _Result.load(_path(folder, problem, target).read_bytes()).config
    except (OSError, ValueError):
        return None


def remember(problem: Problem, target: Target, config: str) -> None:
    folder = cache_folder() / _FOLDER
    try:
        publish(_path(folder, problem, target), _Result(config=config).dump())
        _readable_folder.cache_clear()
    except OSError as error:
        message = f"the tuning result is not kept in {folder}: {error.strerror or error}. Set SDPA_GRAPH_CACHE_DIR."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
