// The static work list: which item a block of a persistent kernel takes next, when every item is a whole tile of
// queries or keys. work_order.h explains columns and ranks. planned_work.h has the list that cuts long items.
#pragma once

#include "common/blocks.h"
#include "common/sequence.h"
#include "common/work_order.h"

struct Item {
  Sequence sequence;  // its batch is negative once the work has run out
  int column;         // within the sequence
  int rank, tiles;
};

// Gives a block its next index in the list. With Cfg::kDynamic and a counter, which an earlier launch zeroed, blocks
// claim indices as they come free. Otherwise indices are dealt in rounds, back and forth, which evens out a sorted
// list. The kCluster blocks of a cluster count as one.
template <int kCluster> class Dealer {
 public:
  DEVICE int next(char* counter) {
    const int block = block_index() / kCluster, blocks = block_count() / kCluster, round = rounds++;
    if (!Cfg::kDynamic || !counter) return round * blocks + (round % 2 ? blocks - 1 - block : block);
    // A block's first item needs no claim. But where items wait for earlier ones, none may be set aside for a block
    // that has yet to start.
    if (!Cfg::kItemsWait && round == 0) return block;
    if (Cfg::kFollowsClear) wait_for_previous_kernel();
    const int claimed = lane_index() == 0 ? atomic_add(reinterpret_cast<int*>(counter), 1) : 0;
    return shuffle(claimed, 0) + (Cfg::kItemsWait ? 0 : blocks);
  }

 private:
  int rounds = 0;
};

// Finds an index's sequence when the lengths are on the device. A wave looks at a window of sequences, one for each
// lane, and lists the costliest of them first. The indices that it is asked for must rise.
template <class Tiling> class SequenceWindow {
 public:
  // Moves on until the window holds `index`. False if the batch ends first.
  DEVICE bool reach(const AttentionArgs& a, int columns, int index) {
    while (index >= end) {
      if (next_batch >= a.batch) return false;
      slide(a, columns);
    }
    return true;
  }

  // Gives the sequence of `index`, and leaves in it the index within that sequence.
  DEVICE Sequence find(int& index) const {
    int lane = 0;
    for (u32 owner = wave_ballot(index >= own_items.begin && index < own_items.end); owner > 1; owner /= 2) ++lane;
    index -= shuffle(own_items.begin, lane);
    return {next_batch - kWaveSize + lane, shuffle(own_len_q, lane), shuffle(own_len_kv, lane)};
  }

 private:
  DEVICE void slide(const AttentionArgs& a, int columns) {
    const int batch = next_batch + lane_index(), sequences = lesser(a.batch - next_batch, kWaveSize);
    const Sequence own = batch < a.batch ? sequence_of(a, batch) : Sequence{0, 0, 0};
    const int items = Tiling::tiles(own) * columns, cost = Tiling::cost(own);
    int begin = end;
    for (int lane = 0; lane < sequences; ++lane) {
      const int other_cost = shuffle(cost, lane), other_items = shuffle(items, lane);
      if (other_cost > cost || (other_cost == cost && lane < lane_index())) begin += other_items;
      end += other_items;
    }
    own_items = {begin, begin + items};
    own_len_q = own.len_q, own_len_kv = own.len_kv;
    next_batch += kWaveSize;
  }

  int next_batch = 0, end = 0;  // the first sequence and the first index after the window
  int own_len_q, own_len_kv;    // of this lane's sequence
  Range own_items;
};

// One wave of each block runs this, with all its lanes. `Tiling` gives tiles(sequence) and cost(sequence).
template <class Tiling, int kCluster = 1> class WorkList {
 public:
  DEVICE WorkList(const AttentionArgs& args, const ScheduleArg& schedule) : a(args), s(schedule) {}

  DEVICE Item next() {
    return next([](int index) { return index; });
  }

  // For a kernel that deals parts of items. `item_of` takes a dealt index to its item's index in the list.
  template <class ItemOf> DEVICE Item next(ItemOf item_of) {
    while (true) {
      const int index = item_of(dealer.next(s.counter));
      const Item item = Features::kLengths ? in_uneven_batch(index) : in_even_batch(index);
      if (item.sequence.batch < 0 || item.rank < item.tiles) return item;  // an odd count of tiles leaves half a pair
    }
  }

 private:
  static constexpr Item kNoMore{{-1, 0, 0}, 0, 0, 0};

  // How uneven a sparse mask's strips are is known only on the device. Its first layer stands for all.
  DEVICE int last_group() const {
    const TileListsArg& lists = a.tile_lists;
    return Features::kSparse && lists.order ? greater(s.last_group, order_of(lists, 0)[lists.strips]) : s.last_group;
  }

  DEVICE bool has_pairs() const { return Cfg::kPaired && !s.breaks_pairs; }
  DEVICE bool has_tiers() const { return (Cfg::kPaired || Cfg::kItemsWait) && s.tier; }

  DEVICE Item in_even_batch(int index) const {
    const int tiles = Tiling::tiles(sequence_of(a, 0)), columns = a.batch * s.columns, pairs = ceil_div(tiles, 2);
    if (index >= columns * (has_pairs() && !has_tiers() ? 2 * pairs : tiles)) return kNoMore;
    const Position at = has_tiers()   ? in_tiers(index, columns, tiles, s.tier, s.group)
                        : has_pairs() ? in_pairs(index, columns, pairs, block_count() / kCluster, s.sorted_rounds)
                                      : longest_first(index, columns, tiles, s.group, last_group());
    const int inner = s.batch_first ? a.batch : s.columns, fast = at.column % inner, slow = at.column / inner;
    return {sequence_of(a, s.batch_first ? fast : slow), s.batch_first ? slow : fast, at.rank, tiles};
  }

  DEVICE Item in_uneven_batch(int index) {
    if (!window.reach(a, s.columns, index)) return kNoMore;
    const Sequence sequence = window.find(index);
    const int tiles = Tiling::tiles(sequence);
    const Position at = has_tiers() ? in_tiers(index, s.columns, tiles, s.tier, s.group)
                                    : longest_first(index, s.columns, tiles, s.group, s.last_group);
    return {sequence, at.column, at.rank, tiles};
  }

  const AttentionArgs& a;
  const ScheduleArg& s;
  Dealer<kCluster> dealer;
  SequenceWindow<Tiling> window;
};
