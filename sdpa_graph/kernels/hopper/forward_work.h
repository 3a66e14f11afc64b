// What the warps of a forward kernel agree on: the shape of an item, and the rings of buffers between them.
#pragma once

#include "common/forward_rows.h"
#include "common/walk.h"
#include "hopper/bias.h"
#include "hopper/load.h"
#include "hopper/mailbox.h"

using Element = Cfg::Element;  // what wgmma multiplies

// A warpgroup's 64 rows are kPack heads, which share K and V, of each of kQueries tokens. Heads vary fastest.
constexpr int kQueries = kWarpgroupRows / Cfg::kPack;
constexpr int kLoadedRows = kQueries * Cfg::kPack;  // a pack that does not divide 64 leaves the others over
constexpr int kItemQueries = Cfg::kWarpgroups * kQueries;
constexpr int kPanelsQK = panels_of(Features::kDimQk), kPanelsV = panels_of(Features::kDimV);
constexpr int kConsumerWarps = 4 * Cfg::kWarpgroups;

using ScoreLayout = AccumulatorLayout<Cfg::kKeys, false, Cfg::kPack == 1>;
using OutputRegisters = float[Features::kDimV / 2];

// A slot is one warpgroup's share of an item's queries. Under a causal mask the later slots see more tiles, so without
// ping-pong, warpgroups swap slots after each item to balance the diagonal.
DEVICE int next_slot(int slot) { return Cfg::kSwapsSlots ? Cfg::kWarpgroups - 1 - slot : slot; }

// An item: one block's queries, and the key tiles that they walk. The walk ascends, so that its first tile, which sets
// the softmax's reference, is a whole one where the diagonal cuts the last.
struct alignas(16) Work {
  Sequence sequence;
  int head, query;  // the first of each
  KeyWalk<Cfg::kKeys> keys;
  int split;  // which part of its rows' keys this is; with a planned list or a tail, the first partial row, if any

  static DEVICE Work none() { return {{-1}}; }
  DEVICE bool exists() const { return sequence.batch >= 0; }

  DEVICE Strip strip() const { return {sequence, head, {query, query + kItemQueries}}; }
  DEVICE Strip strip(int slot) const {
    return {sequence, head, {query + slot * kQueries, query + (slot + 1) * kQueries}};
  }

  // Only a planned list has items that are short enough for it to pay that a warpgroup sits them out.
  DEVICE bool needs(int slot) const { return !Cfg::kPlanned || query + slot * kQueries < sequence.len_q; }

  // Queries that see nothing walk one tile past the last key, which is all zeros and all masked.
  DEVICE void walk(const AttentionArgs& a, KeyWalk<Cfg::kKeys> tiles) {
    keys = tiles;
    if (keys.done()) keys = {round_up(a.seq_kv, Cfg::kKeys), 1};
  }
  DEVICE bool advance(const AttentionArgs& a) { return keys.advance(a, strip()); }
};

struct WorkMailbox : Mailbox<Shared::Work, Work> {
  DEVICE Work receive(const AttentionArgs& a) {
    const Work w = Mailbox::receive();
    const auto keys = w.keys.map([](int x) { return uniform(x); });
    return {received(a, w.sequence), uniform(w.head), uniform(w.query), keys, uniform(w.split)};
  }
};

// For a producer warp: calls visit(work) on each item that the scheduling warp sends, or on each key tile of each.
template <class Visit> DEVICE void for_each_item(const AttentionArgs& a, Visit visit) {
  WorkMailbox mailbox;
  for (Work work = mailbox.receive(a); work.exists(); work = mailbox.receive(a)) visit(work);
}
template <class Visit> DEVICE void for_each_key_tile(const AttentionArgs& a, Visit visit) {
  for_each_item(a, [&](Work& work) {
    do visit(work);
    while (work.advance(a));
  });
}

// What the consumers multiply. Where memory holds K or V in another form, it first lands in a ring of its own.
using QRing = Ring<Shared::Q>;  // one for each warpgroup
using KRing = Ring<Shared::K>;
using VRing = Ring<Shared::V>;
using StoredKRing = Ring<Shared::StoredK>;
using StoredVRing = Ring<Shared::StoredV>;
using BiasRing = Ring<Shared::Bias>;
using ForwardBias = BiasTile<kItemQueries, Cfg::kKeys>;

// A warp fills the next stage of a warpgroup's ring with the queries of `slot`.
DEVICE void load_queries(QRing& ring, const RowSource& q, const Work& work, int slot) {
  ring.wait_empty();
  ring.expect(kLoadedRows * kPanelsQK * kPanelBytes);
  const Tile<kWarpgroupRows> tile{ring.address()};
  if (ptx::elect()) q.load<kPanelsQK>(tile, work.strip(slot).tokens.begin, ring.full(), ptx::Eviction::kFirst);
}
