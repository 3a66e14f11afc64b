"""What the models of every family share: the chip's rates, and how work spreads over its multiprocessors."""

import math

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.features import Features
from sdpa_graph.problems.attention import Attention

# As seen on an H200 under load.
CYCLES_PER_US = 1700.0
FLOPS_PER_CYCLE = 4096  # of one multiprocessor, in 16 bits
EXPS_PER_CYCLE = 16
LAUNCH_US = 4.0
OVERLAPPED_LAUNCH_US = 2.0
# The declared lengths of a server's step are maxima. This guesses how much of that work is real.
LIVE_SHARE = 0.5
_STREAMED_SHARE = 11 / 12  # of memory's peak rate, which a kernel that does little but load reaches
_MOST_TILE_BYTES_PER_US = 2.9e6  # the models of the tiled kernels were fitted at this rate, and hold for no higher one


def streaming_us(target: Target, size: float) -> float:
    """The time in which a kernel that does little else reads `size` bytes."""
    return size / (_STREAMED_SHARE * target.memory.bytes_per_us)


def tile_traffic_us(target: Target, size: float) -> float:
    """The same for the kernels that multiply large tiles."""
    return max(streaming_us(target, size), size / _MOST_TILE_BYTES_PER_US)


def has_slow_memory(target: Target) -> bool:
    """Whether it is like an H100's, at 3.35 TB/s or less, and not like an H200's, at 4.8."""
    return target.memory.bytes_per_us < 4e6


def is_busy(features: Features) -> bool:
    """Whether each score takes arithmetic, and so registers, besides the softmax's."""
    return features.random_dropout or not features.plain_scores


def l2_group_bytes(target: Target) -> int:
    """What streamed tiles may fill of L2: a power of two within one half, since a line that both read is held twice."""
    return 1 << (target.memory.l2_bytes // 2).bit_length() - 1


def fits_l2(target: Target, size: int) -> bool:
    """Whether a whole problem's tensors stay in L2. On an H200 they were seen to, up to 36 MB."""
    return 3 * size < 2 * target.memory.l2_bytes


def keys_seen(a: Attention, query: int, queries: int) -> int:
    """How many keys any of `queries` queries from `query` on can see, at the declared lengths."""
    shift = a.seq_kv - a.seq_q if a.band.bottom_right else 0
    begin = 0 if a.band.left is None else max(query + shift - a.band.left + 1, 0)
    end = a.seq_kv if a.band.right is None else min(min(query + queries, a.seq_q) + shift + a.band.right, a.seq_kv)
    return max(end - begin, 0)


def queries_seeing(a: Attention, key: int, keys: int) -> int:
    shift = a.seq_kv - a.seq_q if a.band.bottom_right else 0
    begin = 0 if a.band.right is None else max(key - shift - a.band.right, 0)
    end = a.seq_q if a.band.left is None else min(min(key + keys, a.seq_kv) - 1 - shift + a.band.left, a.seq_q)
    return max(end - begin, 0)


def decodes_unevenly(a: Attention) -> bool:
    """Whether a batch of decodes needs dividing by its real lengths.

    A lone sequence is always divided so, and a window or a short context evens out a batch.
    """
    return a.lengths is not None and a.batch > 1 and keys_seen(a, 0, a.seq_q) > 1024


def sampled_tiles(tokens: int, tile: int) -> list[int]:
    """The first tokens of a few evenly spread tiles, the first and the last among them."""
    last = ceil_div(tokens, tile) - 1
    count = min(last, 4)
    return [i * last // max(count, 1) * tile for i in range(count + 1)]


def keys_of_sampled_tiles(a: Attention, queries: int) -> list[int]:
    """How many keys each of a few tiles of so many queries sees."""
    if a.band.left is None and a.band.right is None:
        return [a.seq_kv]
    return [keys_seen(a, query, queries) for query in sampled_tiles(a.seq_q, queries)]


def makespan(costs: list[float], items: int, workers: int) -> float:
    """When the last worker finishes `items` items, longest first, whose costs are spread like `costs`."""
    mean, longest, shortest = sum(costs) / len(costs), max(costs), min(costs)
    idle_share = ceil_div(items, workers) - items / workers  # of the last round, which holds the shortest items
    return max(longest, items * mean / workers + idle_share * shortest)


def smooth_max(x: float, y: float) -> float:
    """The time of two things that mostly overlap."""
    return math.sqrt(math.hypot(x * x, y * y))
