// Deals out a persistent kernel's work. A column is what shares its streamed tiles, such as one head of one sequence.
// An item is one of a column's resident tiles, named by its rank: rank 0 has the most work.
#pragma once

#include "common/sequence.h"
#include "hopper/pipeline.h"

struct Item {
  Sequence sequence;  // its batch is negative once the work has run out
  int column;         // within the sequence
  int rank, tiles;
};

// One warp of each block runs this, with all its lanes. `Side` gives tiles(sequence) and cost(sequence).
//
// Items form one list. With Cfg::kDynamic and a counter, which an earlier launch zeroed, blocks claim them in order.
// Otherwise the list is dealt in rounds, back and forth, which evens out items that are sorted by length.
template <class Side> class Schedule {
 public:
  DEVICE Schedule(const AttentionArgs& args, const ScheduleArg& schedule) : a(args), s(schedule) {}

  DEVICE Item next() {
    while (true) {
      Item item = Features::kLengths ? among_sequences(claim()) : in_dense_batch(claim());
      if (item.sequence.batch < 0 || item.rank < item.tiles) return item;
    }
  }

 private:
  struct Position {
    int column, rank;
  };
  static constexpr Item kDone{{-1, 0, 0}, 0, 0, 0};

  DEVICE int claim() {
    int worker = block_index(), turn = round++;
    if (!Cfg::kDynamic || !s.counter) return turn * block_count() + (turn % 2 ? block_count() - 1 - worker : worker);
    // Where items wait for earlier ones, none may be set aside for a block that has yet to start.
    if (!Cfg::kItemsWait && turn == 0) return worker;
    if (Cfg::kFollowsClear) wait_for_previous_kernel();
    int index = lane_index() == 0 ? atomic_add(reinterpret_cast<int*>(s.counter), 1) : 0;
    return uniform(index) + (Cfg::kItemsWait ? 0 : block_count());
  }

  // Longest first within groups of columns that are small enough to stay in L2. The last group is larger, so that
  // the list ends with enough short items to even out the blocks.
  DEVICE Position grouped(int index, int columns, int tiles) const {
    int groups = greater(columns - s.last_group, 0) / s.group, group = lesser(index / (s.group * tiles), groups);
    int first = group * s.group, size = group < groups ? s.group : columns - first;
    index -= first * tiles;
    return {first + index % size, index / size};
  }

  // For a triangle of work. Ranks r and 2 * pairs - 1 - r always add up to the same, so a block takes one such pair
  // in each two rounds, and columns go by in order. The last rounds, which pairs would not fill, are sorted by rank.
  DEVICE Position paired(int index, int columns, int pairs) const {
    int n = block_count(), whole = greater(columns * pairs / n - s.sorted_rounds, 0) * n;
    if (index < 2 * whole) {
      int turn = index / n, pair = turn / 2 * n + (turn % 2 ? n - 1 - index % n : index % n);
      return {pair / pairs, turn % 2 ? 2 * pairs - 1 - pair % pairs : pair % pairs};
    }
    index -= 2 * whole;
    int left = columns * pairs - whole, taken = whole % pairs, full = columns - 1 - whole / pairs;
    bool second = index >= left;
    if (second) index = 2 * left - 1 - index;
    // One column has already given up its first `taken` pairs.
    bool early = index < taken * full;
    int width = early ? full : full + 1, from = early ? index : index + taken, rank = from / width;
    return {columns - 1 - from % width, second ? 2 * pairs - 1 - rank : rank};
  }

  DEVICE Item in_dense_batch(int index) const {
    int tiles = Side::tiles(sequence_of(a, 0)), columns = a.batch * s.columns, pairs = ceil_div(tiles, 2);
    if (index >= columns * (Cfg::kPaired ? 2 * pairs : tiles)) return kDone;
    Position at = Cfg::kPaired ? paired(index, columns, pairs) : grouped(index, columns, tiles);
    int inner = s.batch_first ? a.batch : s.columns, fast = at.column % inner, slow = at.column / inner;
    return {sequence_of(a, s.batch_first ? fast : slow), s.batch_first ? slow : fast, at.rank, tiles};
  }

  // Sequences are taken 32 at a time, one a lane, and the costliest of those first. Indices only ever rise.
  DEVICE Item among_sequences(int index) {
    while (index >= window_end) {
      if (next_batch >= a.batch) return kDone;
      sort_window();
    }
    int lane = 0;
    for (u32 hit = wave_ballot(index >= own_items.begin && index < own_items.end); hit > 1; hit /= 2) ++lane;
    Sequence sequence{next_batch - kWaveSize + lane, shuffle(own_len_q, lane), shuffle(own_len_kv, lane)};
    int tiles = Side::tiles(sequence);
    Position at = grouped(index - shuffle(own_items.begin, lane), s.columns, tiles);
    return {sequence, at.column, at.rank, tiles};
  }

  DEVICE void sort_window() {
    int batch = next_batch + lane_index(), count = lesser(a.batch - next_batch, kWaveSize);
    Sequence own = batch < a.batch ? sequence_of(a, batch) : Sequence{0, 0, 0};
    int items = Side::tiles(own) * s.columns, cost = Side::cost(own), begin = window_end;
    for (int lane = 0; lane < count; ++lane) {
      int other_cost = shuffle(cost, lane), other_items = shuffle(items, lane);
      if (other_cost > cost || (other_cost == cost && lane < lane_index())) begin += other_items;
      window_end += other_items;
    }
    own_items = {begin, begin + items};
    own_len_q = own.len_q, own_len_kv = own.len_kv;
    next_batch += kWaveSize;
  }

  const AttentionArgs& a;
  const ScheduleArg& s;
  int round = 0, next_batch = 0, window_end = 0, own_len_q, own_len_kv;
  Range own_items;
};

// A sequence that came through a mailbox, with what the compiler can know of it restored.
DEVICE Sequence received(const AttentionArgs& a, const Sequence& s) {
  int batch = uniform(s.batch);
  return Features::kLengths ? Sequence{batch, uniform(s.len_q), uniform(s.len_kv)} : sequence_of(a, batch);
}
