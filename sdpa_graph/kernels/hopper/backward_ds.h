// A step's dS on its way to dQ. That product sums over both warpgroups' keys, so they share dS through shared memory.
#pragma once

#include "hopper/backward_factors.h"
#include "hopper/dq.h"

// In 16 bits the tile has a row for each key, and the product transposes it and K. FP8's cannot, so there it has a row
// for each query, and K is transposed beforehand.
//
// The ring has two buffers and needs no `empty` barrier: a warpgroup that writes has seen the other's previous dS,
// which that one wrote after it had finished with this buffer.
class SharedDs {
 public:
  // Writes the 16 keys of a consumer warp.
  DEVICE void write(const StoredScores& ds, int warp) const {
    if constexpr (Features::kFp8) {
      // A word has two queries of each of a thread's two keys. Once each half is of one query, a transposing store
      // gives that query its 16 keys in KeyOrder::kAlternating.
      const u32 own = Tile<kQueries>{ring.address()}.chunk(u32(thread_index()) % kWaveSize, warp);
#pragma unroll
      for (int i = 0; i < kQueries / 32; ++i) {
        u32 words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) words[j] = ptx::permute_bytes(ds[4 * i + j], 0, 0x3120);
        ptx::store_matrices<true>(own + i * 32 * kPanelBytes, words);
      }
    } else {
      const Tile<kKeys> own = Tile<kKeys>{ring.address()}.from_row(warp / 4 * kWarpgroupRows);
#pragma unroll
      for (int i = 0; i < kQueries / 16; ++i) ptx::store_matrices<false>(operand_address(own, i), ds + 4 * i);
    }
    ring.mark_full();
  }

  // Starts a warpgroup's piece of dS K, once both have written their dS.
  template <int N> DEVICE void start_dq(float (&dq)[N], DqPiece piece, Tile<kKeys> k) {
    using Product = ptx::Wgmma<OutputGradient, 2 * N, Element>;
    const Tile<kKeys> ds{ring.address()};
    const int query = piece.first_row(), feature = piece.first_column();
    ring.wait_full();
    ring.advance();
    ptx::fence_async_shared();  // here it costs less than where dS is written, since products are running
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < steps_of(kKeys); ++i) {
      if constexpr (Features::kFp8)
        Product::template run<false, false>(dq, ds.from_row(query).along(i), k.from_row(feature).along(i), i > 0);
      else
        Product::template run<true, true>(dq, ds.from_byte(2 * query).down(i), k.from_byte(2 * feature).down(i), i > 0);
    }
    ptx::wgmma_commit();
  }

 private:
  DsRing ring;
};
