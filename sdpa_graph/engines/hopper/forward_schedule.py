"""How the forward kernel's items are dealt to its blocks: among how many, in which order, and with what tail."""

from sdpa_graph.backends.device import Target
from sdpa_graph.engines.arena import ceil_div
from sdpa_graph.engines.divisor import divisor
from sdpa_graph.engines.hopper import cost
from sdpa_graph.engines.hopper.forward_config import ForwardConfig, has_like_items
from sdpa_graph.engines.hopper.schedule import ScheduleArg, sorted_rounds
from sdpa_graph.engines.params import Address
from sdpa_graph.engines.passes import TailArg
from sdpa_graph.engines.tensor_args import live_strides
from sdpa_graph.problems.attention import Attention


def _has_short_columns(a: Attention, items: int, tiles: int, target: Target, workers: int) -> bool:
    """Whether all of a causal column's items should start together, and not in pairs.

    Pairs read a column's K and V in two rounds, which L2 does not span. That matters where memory sets the pace: up to
    1,024 keys on an H100, and 512 on an H200. Dealing back and forth still pairs each long item with a short one, if
    two rounds hold whole columns.
    """
    if a.band.right is None or a.lengths or a.is_sparse:
        return False
    most_keys = 1024 if cost.has_slow_memory(target) and a.q.itemsize == 2 else 512
    is_balanced = 2 * workers % tiles == 0 and items >= 4 * workers
    return a.seq_kv <= most_keys and tiles <= 8 and is_balanced


def workers_of(a: Attention, config: ForwardConfig, target: Target) -> int:
    """How many blocks share the list.

    Where every round takes equally long, slightly fewer blocks that need no more rounds are 1% faster on an H100.
    """
    items, tiles = config.items(a), config.query_tiles(a)
    if tail := config.tail_items(a, target.multiprocessors):
        return min(items + tail * (config.tail_splits - 1), target.multiprocessors)
    most = min(items, target.multiprocessors)
    fewest = ceil_div(items, ceil_div(items, most))
    has_even_rounds = has_like_items(a) or _has_short_columns(a, items, tiles, target, fewest)
    return fewest if has_even_rounds and not config.dynamic and fewest >= 0.9 * most else most


def schedule_arg(
    a: Attention, config: ForwardConfig, target: Target, workers: int, counter: Address | None
) -> ScheduleArg:
    columns, tiles = a.heads // config.pack * config.splits, config.query_tiles(a)
    shares_bias = a.bias is not None and a.bias.dim[2] > 1 and live_strides(a.bias)[0] == 0 < live_strides(a.bias)[1]
    if a.band.right is None and not a.is_sparse:
        group = last_group = 1  # items are alike, so a column's go together
    else:
        column_bytes = a.seq_kv * (a.dim_qk + a.dim_v) * a.q.itemsize * config.pack // a.k_group
        group, last_group = max(cost.l2_group_bytes(target) // max(column_bytes, 1), 1), ceil_div(2 * workers, tiles)
        group = min(group, last_group)
        last_group = group if a.is_sparse and not a.lengths else last_group  # the device knows better
    short_columns = not config.dynamic and _has_short_columns(a, config.items(a), tiles, target, workers)
    return ScheduleArg(
        counter=counter,
        columns=columns,
        group=1 if short_columns else group,
        last_group=last_group,
        sorted_rounds=sorted_rounds(a.batch * columns, tiles, workers),
        breaks_pairs=config.dynamic,
        tier=tiles if short_columns else 0,
        batch_first=shares_bias and config.tail_splits == 1,  # kernels/common/tail.h knows one order
    )


def tail_arg(a: Attention, config: ForwardConfig, target: Target) -> TailArg | None:
    if not (items := config.tail_items(a, target.multiprocessors)):
        return None
    return TailArg(
        first_item=config.items(a) - items,
        items=items,
        splits=divisor(config.tail_splits),
        rows=divisor(config.item_queries * config.pack),
        item_queries=config.item_queries,
        pack_heads=divisor(config.pack),
        packs=divisor(a.heads // config.pack),
        tiles=divisor(config.query_tiles(a)),
    )
