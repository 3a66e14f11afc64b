"""The run-time side of kernels/common/work_list.h."""

from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.params import I32, Ptr, Struct


class ScheduleArg(Struct):
    counter: Ptr = None  # for a dynamic schedule
    columns: I32  # of each sequence
    group: I32  # columns whose items are sorted together
    last_group: I32  # the least that the last group has
    sorted_rounds: I32  # whole rounds of pairs that are broken up with the last, partial one
    breaks_pairs: I32 = 0  # whether a kernel that would pair items takes the longest first instead
    tier: I32 = 0  # ranks that start together; if not 0, `in_tiers` replaces pairs, or the order of items that wait
    batch_first: I32 = 0  # whether neighbouring columns differ in batch entry rather than in head


def sorted_rounds(columns: int, tiles: int, workers: int) -> int:
    """Breaking up a round evens out the end, but spreads its columns over more time than short ones stay in L2."""
    last_round = columns * ceil_div(tiles, 2) % workers or workers
    return int(tiles > 8 or last_round < 0.8 * workers)
