// O = softmax(scores(Q K^T)) V for at most 16 rows, where the time goes to reading K and V or to waiting for them.
//
// A column is the rows that share K and V: every query of a few heads. wgmma would spend 64 rows on them, one tile
// after another. Here each warp takes tiles of its own with mma.sync, through a ring of its own, and leaves one split.
// The column's blocks form a cluster, and so can then merge the splits themselves, with no second launch.
#pragma once

#include "common/combine.h"
#include "hopper/store.h"

using Element = Features::Element;
constexpr int kKeys = 16;
using Layout = AccumulatorLayout<kKeys, false, false>;

// One head's K or V, a tile at a time. A tile lies within one page.
template <int kFeatures, bool kPaged> class KeySource {
 public:
  static constexpr int kChunks = kFeatures / 8, kRowBytes = (kChunks + 1) * 16;  // an odd number avoids bank conflicts
  static constexpr int kTileBytes = kKeys * kRowBytes;

  DEVICE KeySource(const KeysArg& keys, const PagesArg& pages, const Sequence& sequence, int head)
      : t(keys.tensor), page_size(keys.page_size), table(pages, kPaged ? sequence.batch : 0), length(sequence.len_kv),
        origin(row_of<Element>(t, kPaged ? 0 : sequence.batch, quotient(head, keys.group), 0)) {}

  // The sequence must have a key. With no branch, several of these wait for their page numbers together.
  DEVICE const Element* find(u32 key) const {
    key = lesser(key, length - 1);
    i64 page = kPaged ? table.page(divide(key, page_size)) : 0;
    return origin + page * t.stride[0] + key * t.stride[2];
  }

  // Rows past the length become zeros.
  DEVICE void start(u32 to, const Element* tile, int key) const {
    u32 stride = t.stride[2] * sizeof(Element), lane = u32(thread_index()) % kWaveSize;
#pragma unroll
    for (int first = 0; first < kKeys * kChunks; first += kWaveSize) {
      u32 chunk = first % kChunks + lane, row = first / kChunks + chunk / kChunks, byte = chunk % kChunks * 16;
      ptx::copy_async(to + row * kRowBytes + byte, reinterpret_cast<const char*>(tile) + (row * stride + byte), row < length - key);
    }
  }

 private:
  const TensorArg& t;
  const Divisor& page_size;
  PageTable table;
  u32 length;
  const Element* origin;
};

using K = KeySource<Features::kDimQk, Features::kPagedK>;
using V = KeySource<Features::kDimV, Features::kPagedV>;
constexpr int kStageBytes = K::kTileBytes + V::kTileBytes;

DEVICE void load_queries(u32 (&q)[Features::kDimQk / 4], const DecodeParams& p, const Sequence& sequence, const Place<Layout>& place) {
#pragma unroll
  for (int l = 0; l < 2; ++l) {
    const u32* row = reinterpret_cast<const u32*>(row_of<Element>(p.q, sequence.batch, place.head[l], place.line[l]));
#pragma unroll
    for (int i = 0; i < Features::kDimQk / 8; ++i) q[2 * i + l] = place.line[l] < sequence.len_q ? row[4 * i + lane_index() % 4] : 0;
  }
}

// Split number `split` takes every `splits`-th tile, so that the column's warps read neighbouring memory together.
DEVICE void attend(const DecodeParams& p, const Sequence& sequence, int head, int split) {
  const AttentionArgs& a = p.attention;
  const Band band(a, sequence);
  const Range queries{0, a.seq_q}, keys = band.keys(queries);
  const int first_key = (keys.begin / kKeys + split) * kKeys, stride = p.merge.splits.count * kKeys, lane = lane_index();
  const K k(p.k, a.k_pages, sequence, head);
  const V v(p.v, a.v_pages, sequence, head);
  const u32 ring = shared_at(warp_index() * Cfg::kStages * kStageBytes);

  // Page numbers are read for all stages at once, and later a step ahead, since each read takes as long as a tile's.
  struct Tiles { const Element *k, *v; };
  auto find = [&](int key) { return Tiles{k.find(key), v.find(key)}; };
  auto start = [&](int stage, Tiles from, int key) {
    if (key < keys.end) k.start(ring + stage * kStageBytes, from.k, key), v.start(ring + stage * kStageBytes + K::kTileBytes, from.v, key);
    ptx::copy_async_commit();
  };
  if (first_key < keys.end) {
    Tiles first[Cfg::kStages];
#pragma unroll
    for (int stage = 0; stage < Cfg::kStages; ++stage) first[stage] = find(first_key + stage * stride);
#pragma unroll
    for (int stage = 0; stage < Cfg::kStages; ++stage) start(stage, first[stage], first_key + stage * stride);
  }

  Place<Layout> place{sequence.batch};
#pragma unroll
  for (int l = 0; l < 2; ++l) {
    u32 row = Layout::row(l) % 16;
    place.line[l] = divide(row, p.packed_heads), place.head[l] = head + row;
  }
  u32 q[Features::kDimQk / 4];
  load_queries(q, p, sequence, place);
  const ScoreFunction function(a);
  const Dropout<Layout> dropout(a, place);
  Softmax<Layout> softmax;
  softmax.reset();
  float o[Features::kDimV / 2] = {};

  for (int key = first_key, stage = 0; key < keys.end; key += stride, stage = (stage + 1) % Cfg::kStages) {
    Tiles later = find(key + Cfg::kStages * stride);
    ptx::copy_async_wait<Cfg::kStages - 1>();
    ptx::sync_warp();
    u32 tile = ring + stage * kStageBytes, fragment[4], probabilities[4];
    Scores<Layout> s = {};
#pragma unroll
    for (int step = 0; step < Features::kDimQk / 16; ++step) {
      ptx::load_matrices<false>(fragment, tile + (lane / 16 * 8 + lane % 8) * K::kRowBytes + lane / 8 % 2 * 16 + step * 32);
      ptx::mma<Element>(s, q + 4 * step, fragment), ptx::mma<Element>(s + 4, q + 4 * step, fragment + 2);
    }

    place.first = key + Layout::first_column();
    function.apply<Layout>(s, sequence, place);
    if (band.cuts(queries, {key, key + kKeys})) band.apply<Layout>(s, place);
    if (softmax.follow(s, function.unit())) {
#pragma unroll
      for (int i = 0; i < Features::kDimV / 2; ++i) o[i] *= softmax.rescale[i / 2 % 2];
    }
    softmax.exponentiate(s, function.unit());
    dropout.apply(a, s, place);
    narrow<Element>(probabilities, s);

#pragma unroll
    for (int step = 0; step < Features::kDimV / 16; ++step) {
      ptx::load_matrices<true>(fragment, tile + K::kTileBytes + lane % 16 * V::kRowBytes + lane / 16 * 16 + step * 32);
      ptx::mma<Element>(o + 8 * step, probabilities, fragment), ptx::mma<Element>(o + 8 * step + 4, probabilities, fragment + 2);
    }
    ptx::sync_warp();
    start(stage, later, key + Cfg::kStages * stride);
  }

#pragma unroll
  for (int l = 0; l < 2; ++l) {
    bool live = place.line[l] < sequence.len_q;
    PartialRow partial(a, p.merge.splits, sequence.batch, place.head[l], place.line[l], split);
    RowTotal total = softmax.total(l, function.unit());
    if (live && lane % 4 == 0) *partial.total = total;
    store_line(live ? partial.output : nullptr, o, l, 1.f);
  }
}

DEVICE void run(const DecodeParams& p) {
  const AttentionArgs& a = p.attention;
  u32 part = block_index(), column = divide(part, p.blocks), pack = column, batch = divide(pack, p.columns);
  attend(p, sequence_of(a, batch), pack * p.packed_heads.value, part * Cfg::kWarps + warp_index());
  u32 rows = p.packed_heads.value * a.seq_q, threads = Cfg::kWarps * kWaveSize;
  for (u32 first = 0; first < rows * kPieces << p.merge.sharers_log2; first += p.blocks.value * threads) {
    combine(a, p.merge, column * rows, rows, first + part * threads + thread_index(), [&] {
      if (first == 0) ptx::cluster_sync();
    });
  }
}
