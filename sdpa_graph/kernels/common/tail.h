// The tail of a static work list whose items are all alike: those that are left over after its last full round.
//
// Whole, they would keep some multiprocessors busy for one more round while the others idle. So each is cut into
// splits of its keys, which all blocks share, and passes/combine.h merges those. The workspace has a partial row for
// each item, split and row of the item, in that order.
#pragma once

#include "common/divisor.h"

// What the index that a block is dealt stands for.
struct TailSplit {
  int item, split = 0, splits = 1;
  int partial_row = -1;  // the first, or negative for a whole item

  TailSplit() = default;
  DEVICE TailSplit(const TailArg& tail, int index) : item(index) {
    if (tail.items == 0 || index < tail.first_item) return;
    u32 rest = index - tail.first_item;
    partial_row = rest * tail.rows.value;
    item = tail.first_item + divide(rest, tail.splits);
    split = rest, splits = tail.splits.value;
  }
};

// The `index`-th row of the tail's items. Within an item, the heads of a pack vary fastest.
struct TailRow {
  int batch, head, query;
  int partial_row;  // of its first split; the others follow an item's rows apart

  DEVICE TailRow(const TailArg& tail, u32 index) {
    u32 row = index;
    const u32 own_item = divide(row, tail.rows);
    partial_row = own_item * tail.splits.value * tail.rows.value + row;
    u32 tile = tail.first_item + own_item, pack = divide(tile, tail.tiles);
    batch = divide(pack, tail.packs);
    query = tile * tail.item_queries + divide(row, tail.pack_heads);
    head = pack * tail.pack_heads.value + row;
  }
};
