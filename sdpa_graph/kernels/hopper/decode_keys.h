// From one head's K or V to a warp's ring, for the decode kernel.
#pragma once

#include "common/divisor.h"
#include "common/sequence.h"
#include "hopper/tile.h"

constexpr int kKeys = 16;  // of a tile, which lies within one page

// The tiles that one warp takes.
struct Walk {
  int first, stride, end;
  DEVICE int key(int step) const { return first + step * stride; }
  DEVICE bool has(int step) const { return key(step) < end; }
};

template <int kFeatures, bool kPaged> class KeySource {
 public:
  static constexpr int kChunks = kFeatures / 8, kTileBytes = ceil_div(kChunks, 8) * Tile<kKeys>::kPanelStride;

  DEVICE KeySource(const DecodeParams& p, const KeysArg& keys, const PagesArg& pages, const Sequence& sequence, int head, Walk walk)
      : t(keys.tensor), page_size(keys.page_size), table(pages, kPaged ? sequence.batch : 0), walk(walk),
        length(sequence.len_kv), listed(Features::kRagged ? length : p.attention.seq_kv),
        eviction(walk.end - walk.first <= p.few_keys ? ptx::Eviction::kFirst : ptx::Eviction::kNormal),
        origin(row_of<Features::Element>(t, kPaged ? 0 : sequence.batch, quotient(head, keys.group), 0)) {}

  // Call this before each step's `start`. A read of the table waits behind every tile in flight, so it is rare: each
  // lane reads the page of one of the next 32 steps.
  DEVICE void look_ahead(int step) {
    if (!kPaged || step % kWaveSize || (Features::kRagged && !listed)) return;
    entry = table.entry(quotient(lesser<u32>(walk.key(step + lane_index()), listed - 1), page_size));
  }

  // Starts the step's tile, if it has one, as a group of its own. Rows past the length become zeros.
  DEVICE void start(u32 to, int step) const {
    if (walk.has(step)) {
      u32 key = walk.key(step), rows = length - key, stride = t.stride[2] * sizeof(Features::Element), lane = u32(thread_index()) % kWaveSize;
      i64 page = kPaged ? table.clamped(shuffle(entry, step % kWaveSize)) : 0;
      if (kPaged) divide(key, page_size);
      const char* tile = reinterpret_cast<const char*>(origin + page * t.stride[0] + key * t.stride[2]);
#pragma unroll
      for (int first = 0; first < kKeys * kChunks; first += kWaveSize) {
        u32 chunk = first % kChunks + lane, row = first / kChunks + chunk / kChunks, column = chunk % kChunks;
        ptx::copy_async(to + Tile<kKeys>{}.chunk(row, column), tile + (row * stride + column * 16), row < rows, eviction);
      }
    }
    ptx::copy_async_commit();
  }

 private:
  const TensorArg& t;
  const Divisor& page_size;
  PageTable table;
  Walk walk;
  u32 length;
  u32 listed;  // the keys that the table is known to cover. Unless it is ragged, its first read need not wait for the length.
  ptx::Eviction eviction;
  const Features::Element* origin;
  int entry = 0;
};
