"""The Python side of kernels/hopper/forward_consumer.h, which the forward and the serving families share."""

from typing import Any

from sdpa_graph.engines import passes
from sdpa_graph.engines.arena import Arena, ceil_div
from sdpa_graph.engines.features import Features
from sdpa_graph.engines.hopper.shared import BLOCK_BYTES, STEP_BYTES, WARPGROUP_THREADS, Region, SharedMemory
from sdpa_graph.engines.params import I32, Ptr, Struct
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, TensorArg, tensor_arg
from sdpa_graph.problems.attention import Forward
from sdpa_graph.problems.dtypes import ITEMSIZE

# A sum of FP8 products loses up to 1% for each 512 keys, so O is flushed that often. See forward_flush.h.
_FP8_SEGMENT_KEYS = 512
# Lifts an FP8 P away from underflow. What e4m3 has left above it is the softmax's slack. With 6, so many tiles of
# normal scores are redone that the kernel takes 4 to 10% longer on an H100; with 4, it saves only 1% more.
_FP8_GAIN_LOG2 = 5
# The same for the fp16 P that goes with a widened FP8 cache.
WIDENED_GAIN_LOG2 = 10


class ForwardOutputs(Struct):
    o: TensorArg | None
    splits: passes.SplitsArg | None
    carry: Ptr  # what shared memory has no room for
    has_padding: I32
    rows: passes.RowOutputs


def has_padding(problem: Forward) -> bool:
    """Whether some output has rows past the lengths."""
    outputs = problem.attention.o, problem.attention.stats, problem.score_max, problem.score_sum_exp
    return any(x and not x.ragged_offset for x in outputs)


def forward_outputs(
    problem: Forward, splits: passes.SplitsArg | None, carry_bytes: int, workspace: Arena
) -> ForwardOutputs:
    a = problem.attention
    return ForwardOutputs(
        o=tensor_arg(a.o, chunked=True),
        splits=splits,
        carry=passes.in_workspace(workspace.take("carry", carry_bytes)) if carry_bytes else None,
        has_padding=has_padding(problem),
        rows=passes.row_outputs(problem),
    )


def fp8_segment_tiles(features: Features, keys: int) -> int:
    """0 if the products are not FP8."""
    return _FP8_SEGMENT_KEYS // keys * features.fp8


def consumer_constants(features: Features, keys: int, **others: Any) -> dict[str, Any]:
    """The members of `Cfg` that the consumer reads besides a config's fields, as the forward family has them."""
    return {
        "keys": keys,
        "element": features.element,
        "staged_bias": features.element,
        "exact_max": features.exact_max,
        "gain_log2": _FP8_GAIN_LOG2 * features.fp8,
        "segment_tiles": fp8_segment_tiles(features, keys),
        "producer_warpgroups": 1,
        **dict.fromkeys(("split", "tail", "planned", "invariant", "swaps_slots"), False),
        **dict.fromkeys(("plain_loop", "tight_loop", "operands_by_copy_async", "short_carry"), False),
        **others,
    }


def qk_steps(features: Features) -> int:
    return ceil_div(features.dim_qk * ITEMSIZE[features.element], STEP_BYTES)


def tile_registers(features: Features, keys: int, held: int, early: int) -> int:
    """What a consumer thread spends on O, the scores, P and Q."""
    return features.dim_v // 2 + keys // 2 + keys * ITEMSIZE[features.element] // 8 + 2 * early + 4 * held


def spare_registers(features: Features, staged_bias: bool = False) -> int:
    """What a consumer needs besides its tiles, as read from ptxas's spill reports."""
    reads_memory = (features.bias and not staged_bias) or features.mask_dropout or features.captured_tensors
    reads_memory |= features.kv_mask or features.key_mask
    changes_scores = (16 if features.sparse else 8) * (staged_bias or features.score_mod)
    return 32 + 24 * features.random_dropout + 40 * reads_memory + changes_scores


def _carry_chunks(features: Features) -> int:
    """A thread's registers of O, and the totals of a segment, in units of 16 bytes."""
    return features.dim_v // 8 + (not features.fp8)


def with_carry(features: Features, warpgroups: int, segmented: bool, **regions: Region) -> SharedMemory:
    """These regions, and as much of the segments' carry as fits beside them."""
    carry = Region(_carry_chunks(features) * segmented, warpgroups * WARPGROUP_THREADS * CHUNK_BYTES, barriers=False)
    while (shared := SharedMemory(**regions, carry=carry)).size > BLOCK_BYTES and carry.stages:
        carry = carry._replace(stages=carry.stages - 1)
    return shared


def short_carry(features: Features, warpgroups: int) -> Region:
    """An FP8 carry in 16 bits, all of which lies in shared memory."""
    return Region(features.dim_v // 16, warpgroups * WARPGROUP_THREADS * CHUNK_BYTES, barriers=False)


def carry_overflow(features: Features, shared: SharedMemory) -> int:
    """The bytes of one block's carry that lie in the workspace, if it has segments."""
    carry = shared.region("carry")
    return (_carry_chunks(features) - carry.stages) * carry.stage_bytes
