// What the backward kernel's warps agree on: the shape of an item, and the rings between them.
//
// One side's tiles are resident for a whole item, while the other side's stream past. With Cfg::kOwnsKeys, K and V are
// resident and Q and dO stream; otherwise it is the reverse.
#pragma once

#include "common/backward_rows.h"
#include "common/walk.h"
#include "common/work_list.h"
#include "hopper/bias.h"
#include "hopper/load.h"
#include "hopper/mailbox.h"

using Element = Features::Element;
using OutputGradient = Cfg::OutputGradient;  // the type of dO, which in FP8 may differ from Q's
using Factor = Cfg::Factor;                  // of the gradients' products; see backward_factors.h

constexpr int kWarpgroups = 2, kConsumerWarps = 4 * kWarpgroups;
constexpr int kResident = kWarpgroups * kWarpgroupRows, kStream = Cfg::kStream;
constexpr int kPanelsQK = panels_of(Features::kDimQk), kPanelsV = panels_of(Features::kDimV);
constexpr int kQueries = Cfg::kOwnsKeys ? kStream : kResident, kKeys = Cfg::kOwnsKeys ? kResident : kStream;
constexpr bool kNeedsDs = Cfg::kKeyGradient || !Cfg::kOwnsKeys;  // a pass for dV alone needs only P, and never reads V

struct ResidentSide {
  static DEVICE int resident(const Sequence& s) { return Cfg::kOwnsKeys ? s.len_kv : s.len_q; }
  static DEVICE int streamed(const Sequence& s) { return Cfg::kOwnsKeys ? s.len_q : s.len_kv; }
  static DEVICE int tiles(const Sequence& s) { return ceil_div(resident(s), kResident); }
  static DEVICE int cost(const Sequence& s) { return streamed(s); }
};

using Walk = TileWalk<Cfg::kOwnsKeys ? Side::kQueries : Side::kKeys, kStream, Order::kDescending>;

// One streamed tile of one query head.
struct Step {
  Walk tile;
  int head;
};

// An item: a resident tile, and the streamed tiles that it may meet.
struct alignas(16) Work {
  Sequence sequence;
  int head;   // the first query head
  int token;  // the first resident token
  int part;   // which share of the streamed tokens
  Tiles<kStream> streamed;

  DEVICE bool exists() const { return sequence.batch >= 0; }
  DEVICE Strip strip(int of_head) const { return {sequence, of_head, {token, token + kResident}}; }
  DEVICE int end_head(const BackwardParams& p) const { return head + (Cfg::kManyHeads ? p.heads_per_item : 1); }

  DEVICE Point corner(const Step& step) const {
    const int along = step.tile.token;
    return {sequence.batch, step.head, Cfg::kOwnsKeys ? along : token, Cfg::kOwnsKeys ? token : along};
  }

  // No step is the last if a sparse mask hides all the tiles of the last head.
  DEVICE bool is_last(const BackwardParams& p, const Step& step) const {
    return step.tile.is_last() && (!Cfg::kManyHeads || step.head == end_head(p) - 1);
  }

  // Neighbouring items should reach a streamed tile at nearly the same time, while it is in L2. Walking down from the
  // last, they usually start at the same tile, and stay together if all the heads take each tile in turn. In a window
  // they start a few tiles apart, and that lag stays short only if each head takes all its tiles in turn.
  template <class Visit> DEVICE void for_each_step(const BackwardParams& p, Visit visit) const {
    const AttentionArgs& a = p.attention;
    constexpr bool kHeadsTakeEachTile = Cfg::kManyHeads && !Features::kLeftBound && !Features::kSparse;
#pragma unroll 1
    for (int h = head; h < (kHeadsTakeEachTile ? head + 1 : end_head(p)); ++h) {
      Step step{Walk::along(a, strip(h), streamed), h};
      if (step.tile.done()) continue;
      while (true) {
        visit(step);
        if (kHeadsTakeEachTile && ++step.head < end_head(p)) continue;
        step.head = h;
        if (!step.tile.advance(a, strip(h))) break;
      }
    }
  }
};

DEVICE Work work_of(const BackwardParams& p, const Item& item) {
  Work work{item.sequence};
  if (!work.exists()) return work;
  int parts = Cfg::kParts ? p.token_parts : 1;
  work.head = item.column / parts * (Cfg::kManyHeads ? p.heads_per_item : 1);
  work.part = item.column % parts;
  constexpr bool kLastIsLongest = !Cfg::kOwnsKeys && Features::kRightBound;
  work.token =
      strip_of_rank(p.attention, work.sequence.batch, work.head, item.rank, item.tiles, kLastIsLongest) * kResident;
  work.streamed = Walk::span(p.attention, work.strip(work.head));
  if (Cfg::kParts) {  // every key tile is cut at the same queries, so that its parts wait for dQ on one part each
    const int share = round_up(ceil_div(ResidentSide::streamed(work.sequence), parts), kStream);
    const Range all = work.streamed.tokens();
    work.streamed =
        Tiles<kStream>::covering({greater(all.begin, work.part * share), lesser(all.end, (work.part + 1) * share)});
  }
  return work;
}

struct WorkMailbox : Mailbox<Shared::Work, Work> {
  DEVICE Work receive(const AttentionArgs& a) {
    Work w = Mailbox::receive();
    return {received(a, w.sequence),
            uniform(w.head),
            uniform(w.token),
            uniform(w.part),
            {uniform(w.streamed.first), uniform(w.streamed.count)}};
  }
};

using QRing = Ring<Shared::Q>;
using KRing = Ring<Shared::K>;
using VRing = Ring<Shared::V>;
using DoRing = Ring<Shared::DO>;
using DsRing = Ring<Shared::Ds>;
using BiasRing = Ring<Shared::Bias>;
using BackwardBias = BiasTile<kQueries, kKeys>;
