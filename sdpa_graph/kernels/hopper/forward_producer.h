// The producer warps of `hopper_fwd`. Warp 0 takes items off the work list and loads Q and K, and warp 1 loads V. In
// FP8 the other two transpose V, unless transposed_v.h has; otherwise warp 2 may load the bias. Warp 3 writes the
// padded rows.
#pragma once

#include "common/tail.h"
#include "common/work_list.h"
#include "hopper/convert.h"
#include "hopper/forward_output.h"
#include "hopper/unseen_keys.h"

constexpr int kTransposingWarps = Features::kFp8 && !Cfg::kTransposedV ? 2 : 0;
// The warps that read the mailbox besides the consumers.
constexpr int kListeningWarps = 1 + kTransposingWarps + (Shared::Bias::kStages > 0);

struct QueryTiling {
  static DEVICE int tiles(const Sequence& s) { return ceil_div(s.len_q, kItemQueries); }
  static DEVICE int cost(const Sequence& s) { return s.len_kv; }
};

DEVICE Work work_of(const ForwardParams& p, const Item& item, const TailSplit& tail) {
  const AttentionArgs& a = p.attention;
  Work work{item.sequence};
  if (!work.exists()) return work;
  const int splits = Cfg::kSplit ? p.outputs.splits.count : tail.splits, packs = a.heads / Cfg::kPack;
  work.head = (Cfg::kSplit ? item.column % packs : item.column) * Cfg::kPack;
  work.split = Cfg::kSplit ? item.column / packs : tail.partial_row;
  work.query =
      strip_of_rank(a, work.sequence.batch, work.head, item.rank, item.tiles, Features::kRightBound) * kItemQueries;
  // A window's tiles may start at any multiple of 16, which dropout needs, unless they must line up with something
  // else.
  constexpr int kAlignment = Features::kPagedK || Features::kPagedV || Cfg::kTransposedV ? Cfg::kKeys : 16;
  work.walk(a, work.keys.along_part<kAlignment>(a, work.strip(), Cfg::kSplit ? work.split : tail.split, splits));
  return work;
}

// Calls fill(start), where start(tile, barrier) has the copy engine load the current tile of K or V.
template <int kFeatures, bool kPaged, class Fill>
DEVICE void load_keys(const ForwardParams& p, const MappedArg& tensor, const PagesArg& pages, const Work& work,
                      int head, Fill fill) {
  const KeyBoxes<Cfg::kKeys, kFeatures, Element, kPaged> keys(tensor, pages, work.sequence, head);
  const int token = work.keys.token;
  const auto boxes = keys.find(token, keys.read_table(token));
  const auto eviction = p.fits_l2 && !kPaged ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  fill([&](Tile<Cfg::kKeys> tile, u32 barrier) { keys.start(boxes, tile, token, barrier, eviction); });
}

// K's unseen rows do no harm: masking replaces their scores.
DEVICE void load_k(const ForwardParams& p, KRing& ring, const Work& work, int head) {
  load_keys<Features::kDimQk, Features::kPagedK>(p, p.k, p.attention.k_pages, work, head,
                                                 [&](auto start) { fill_stage<Cfg::kKeys, kPanelsQK>(ring, start); });
  ring.advance();
}

// Takes the next item only when it has started the last K of this one, so that a dynamic claim comes late.
DEVICE void schedule_and_load_qk(const ForwardParams& p) {
  const AttentionArgs& a = p.attention;
  WorkList<QueryTiling> list(a, p.schedule);
  WorkMailbox mailbox;
  KRing k_ring;
  QRing q_ring;
  for (bool swapped = true;; swapped = !swapped) {
    TailSplit tail;
    const Item item = list.next([&](int index) { return Cfg::kTail ? (tail = {p.tail, index}).item : index; });
    Work work = work_of(p, item, tail);
    mailbox.send(work);
    // A block that never claimed an item has not waited for the launch that zeroes the counter, and must outlast it.
    if (!work.exists()) return wait_for_previous_kernel();
    const int head = work.head / a.k_group;
    const RowSource q(p.q, work.sequence.batch, work.head, work.sequence.len_q);
    load_k(p, k_ring, work, head);
    for (int w = 0; w < Cfg::kWarpgroups; ++w) {
      QRing ring = q_ring.of_copy(w);
      load_queries(ring, q, work, swapped ? next_slot(w) : w);
    }
    q_ring.advance();
    while (work.advance(a)) load_k(p, k_ring, work, head);
  }
}

template <class Region>
DEVICE void load_v_tile(const ForwardParams& p, Ring<Region>& ring, Landing& landing, const Work& work) {
  const AttentionArgs& a = p.attention;
  load_keys<Features::kDimV, Features::kPagedV>(p, p.v, a.v_pages, work, work.head / a.v_group, [&](auto start) {
    load_seen_keys<Cfg::kKeys, kPanelsV>(ring, landing, a, work.sequence, work.keys.token, start);
  });
}

DEVICE void load_v(const ForwardParams& p) {
  Choose<Features::kFp8, StoredVRing, VRing> ring;
  Landing landing;
  for_each_key_tile(p.attention, [&](const Work& work) { load_v_tile(p, ring, landing, work), ring.advance(); });
}

// The tiles that transposed_v.h leaves for each head. The last is the one of zeros that `Work::walk` may ask for.
DEVICE int transposed_tiles(const AttentionArgs& a) { return ceil_div(a.seq_kv, Cfg::kKeys) + 1; }

DEVICE char* transposed_tile(const ForwardParams& p, const Work& work) {
  const AttentionArgs& a = p.attention;
  const i64 head = i64(work.sequence.batch) * (a.heads / a.v_group) + work.head / a.v_group;
  return p.transposed_v + (head * transposed_tiles(a) + work.keys.token / Cfg::kKeys) * Shared::V::kStageBytes;
}

DEVICE void load_transposed_v(const ForwardParams& p) {
  constexpr int kBytes = Shared::V::kStageBytes;
  VRing ring;
  wait_for_previous_kernel();
  for_each_key_tile(p.attention, [&](const Work& work) {
    const char* tile = transposed_tile(p, work);
    ring.wait_empty();
    ring.expect(kBytes);
    if (ptx::elect()) ptx::bulk_load(ring.address(), tile, kBytes, ring.full());
    ring.advance();
  });
}

DEVICE void produce(const ForwardParams& p, int warp) {
  const AttentionArgs& a = p.attention;
  if (warp == 0) {
    schedule_and_load_qk(p);
  } else if (warp == 1) {
    Cfg::kTransposedV ? load_transposed_v(p) : load_v(p);
  } else if constexpr (kTransposingWarps > 0) {
    StoredVRing stored;
    VRing transposed;
    for_each_key_tile(a, [&](const Work&) {
      convert_tile(transposed, stored,
                   [&](u32 to, u32 from) { transpose_v<kTransposingWarps>({to}, {from}, warp - 2); });
    });
  } else if (warp == 2 && Shared::Bias::kStages > 0) {
    BiasRing ring;
    for_each_key_tile(a, [&](const Work& work) {
      ForwardBias::load(ring, a, p.bias, {work.sequence.batch, work.head, work.query, work.keys.token});
    });
  }
  if (warp == 3) write_padded_rows(a, p.outputs);
}
