"""The decode family: a few rows against many keys. kernels/hopper/decode.h describes it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.backends.device import Target
from sdpa_graph.backends.launch import Kernel, Launch
from sdpa_graph.engines import passes
from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.divisor import Divisor, divisor
from sdpa_graph.engines.family import Config, Family, Program
from sdpa_graph.engines.features import AttentionArgs, Features, attention_args, features_of
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.maps import why_not_attention
from sdpa_graph.engines.hopper.shared import SharedMemory, register_split, scratch_region
from sdpa_graph.engines.params import Struct
from sdpa_graph.engines.source import assemble, constants
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, TensorArg, live_strides, tensor_arg
from sdpa_graph.problems.attention import Attention, Forward
from sdpa_graph.problems.dtypes import SIXTEEN_BIT, DataType
from sdpa_graph.problems.operand import Operand

_ROWS = _KEYS = 16
_MAX_CLUSTER = 8
_TILE_US = 0.35  # of one warp's arithmetic
_STREAMING_LOSS = 1.08  # against the copy engine, which therefore takes the long decodes


class KeysArg(Struct):
    tensor: TensorArg | None
    group: Divisor  # query heads to each of its own
    page_size: Divisor


class DecodeParams(Struct):
    q: TensorArg | None
    k: KeysArg
    v: KeysArg
    blocks: Divisor  # of a column
    columns: Divisor  # of a sequence
    packed_heads: Divisor
    merge: passes.CombineArg
    attention: AttentionArgs


@dataclass(frozen=True)
class DecodeConfig(Config):
    family: ClassVar[str] = "hopper_decode"

    warps: int = 8
    stages: int = 3  # tiles that a warp keeps in flight
    blocks: int = 1  # that share a column's keys, as a cluster


def _pack(a: Attention) -> int:
    """The most heads that share K and V and whose queries fit in one tile's rows."""
    return a.group_divisor(_ROWS // a.seq_q)


def _columns(a: Attention) -> int:
    return a.batch * a.heads // _pack(a)


def _tiles(a: Attention) -> int:
    return ceil_div(cost.keys_seen(a, 0, a.seq_q), _KEYS)


def _keys_arg(x: Operand, group: int) -> KeysArg:
    return KeysArg(tensor=tensor_arg(x, chunked=True), group=divisor(group), page_size=divisor(max(x.dim[2], 1)))


def _shared_bytes(warps: int, stages: int, dim_qk: int, dim_v: int) -> int:
    return warps * stages * _KEYS * 2 * (dim_qk + dim_v + CHUNK_BYTES)


@functools.lru_cache(maxsize=256)
def _kernel(warps: int, stages: int, features: Features, output: DataType) -> Kernel:
    cfg = {"warps": warps, "stages": stages, **passes.combine_constants(features, output), **register_split(1, False)}
    definitions = features.source() + constants("Cfg", cfg) + SharedMemory(scratch=scratch_region(0)).source()
    size = _shared_bytes(warps, stages, features.dim_qk, features.dim_v)
    return assemble(DecodeConfig(warps, stages).name, "hopper/decode.h", DecodeParams, definitions, 32 * warps, size)


class DecodeFamily(Family[Forward, DecodeConfig]):
    problem_type, config_type = Forward, DecodeConfig

    def why_not(self, problem: Forward, target: Target) -> str | None:
        a = problem.attention
        if a.seq_q > _ROWS:
            return f"it takes at most {_ROWS} queries"
        if a.q.dtype not in SIXTEEN_BIT or a.dim_qk % 16 or a.dim_v % 16:
            return "it takes HALF and BFLOAT16, with head dims that are multiples of 16"
        if a.block_mask or any(table and x.dim[2] % _KEYS for x, table in ((a.k, a.k_table), (a.v, a.v_table))):
            return f"it takes no block mask, and only pages that are a multiple of {_KEYS}"
        if a.batch * a.heads * a.seq_q >= 1 << 22 or max(live_strides(x)[2] for x in (a.k, a.v)) >= 1 << 26:
            return "its grid and its offsets within a tile have 32 bits"
        return why_not_attention(problem, target)

    def configs(self, problem: Forward, target: Target) -> Iterator[DecodeConfig]:
        a, columns = problem.attention, _columns(problem.attention)
        assert target.arch is not None
        most = target.arch.shared_bytes // _shared_bytes(1, 1, a.dim_qk, a.dim_v)
        warps = 8 if most >= 16 else 4
        # A cluster lies within one group of multiprocessors, so large ones cannot fill the chip in one wave.
        room = {n: target.multiprocessors * (8 if n <= 2 else 7) // 8 // n for n in (1, 2, 4, _MAX_CLUSTER)}
        blocks = max(n for n in room if n == 1 or (columns <= room[n] and n * warps <= _tiles(a)))
        yield DecodeConfig(warps, min(most // warps, 3), blocks)

    def why_not_config(self, problem: Forward, config: DecodeConfig, target: Target) -> str | None:
        a = problem.attention
        assert target.arch is not None
        if reason := config.why_not_within({"warps": (1, 16), "stages": (1, 8), "blocks": (1, _MAX_CLUSTER)}):
            return reason
        if (need := _shared_bytes(config.warps, config.stages, a.dim_qk, a.dim_v)) > target.arch.shared_bytes:
            return f"it needs {need} bytes of shared memory, and a block has {target.arch.shared_bytes}"
        return None

    def estimate_us(self, problem: Forward, config: DecodeConfig, target: Target) -> float:
        a, blocks = problem.attention, _columns(problem.attention) * config.blocks
        assert target.arch is not None
        resident = target.arch.shared_bytes // _shared_bytes(config.warps, config.stages, a.dim_qk, a.dim_v)
        steps = ceil_div(_tiles(a), config.warps * config.blocks)
        step = max(_TILE_US, cost.MEMORY_LATENCY_US / config.stages)
        busy = ceil_div(blocks, resident * target.multiprocessors) * (steps * step + 2)
        traffic = _columns(a) * _tiles(a) * _KEYS * (a.dim_qk + a.dim_v) * 2
        busy = max(busy, traffic / min(blocks, target.multiprocessors) / cost.BLOCK_BYTES_PER_US)
        return cost.forward_us(busy, traffic * _STREAMING_LOSS, extra_launches=0)

    def program(self, problem: Forward, config: DecodeConfig, target: Target) -> Program:
        a, features, args, workspace = problem.attention, features_of(problem), attention_args(problem), Arena()
        splits = passes.splits_arg(a, config.warps * config.blocks, workspace)
        params = DecodeParams(
            q=tensor_arg(a.q, chunked=True),
            k=_keys_arg(a.k, a.k_group),
            v=_keys_arg(a.v, a.v_group),
            blocks=divisor(config.blocks),
            columns=divisor(a.heads // _pack(a)),
            packed_heads=divisor(_pack(a)),
            merge=passes.combine_arg(problem, splits),
            attention=args,
        )
        kernel = _kernel(config.warps, config.stages, features, a.o.dtype)
        launch = Launch(kernel, _columns(a) * config.blocks, params.pack(), config.blocks)
        return Program((launch, *passes.rng_dump(a, features, args)), workspace_bytes=workspace.size)
