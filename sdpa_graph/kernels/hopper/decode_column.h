// What one block of the decode kernel works on.
#pragma once

#include "common/divisor.h"
#include "common/fragment.h"
#include "common/sequence.h"

constexpr int kRows = 16;

// A group of heads shares K and V. Its rows are numbered by (head, query), and a column is up to kRows of them.
struct Column {
  const Divisor& queries;
  Sequence sequence;
  int first_head;  // of the group
  int first_row, rows;
  int split, rank;  // which of the column's clusters this is, and which block of it

  DEVICE explicit Column(const DecodeParams& p) : queries(p.queries) {
    u32 block = block_index(), cluster = divide(block, p.blocks), column = divide(cluster, p.splits);
    u32 group = divide(column, p.columns), batch = divide(group, p.groups);
    sequence = sequence_of(p.attention, batch);
    first_head = group * p.group_heads;
    first_row = column * kRows, rows = lesser<int>(p.group_heads * queries.value - first_row, kRows);
    split = cluster, rank = block;
  }

  // A row past the column's last has a query past the sequence's.
  DEVICE Point row(int n) const {
    if (n >= rows) return {sequence.batch, first_head, int(queries.value), 0};
    u32 query = first_row + n, head = divide(query, queries);
    return {sequence.batch, first_head + int(head), int(query), 0};
  }
};
