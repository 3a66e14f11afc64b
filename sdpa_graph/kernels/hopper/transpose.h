// Transposes a tile of FP8 in shared memory, since FP8's wgmma takes no transposed operand.
#pragma once

#include "hopper/tile.h"

// The order of each 16 keys in a transposed row. It must be that of the product's other operand.
enum class KeyOrder : u32 {
  kPairs = 0x6420,        // 0, 1, 8, 9, 2, 3, 10, 11, ...: the columns of a thread's scores, as `narrow` leaves them
  kAlternating = 0x6240,  // 0, 8, 1, 9, 2, 10, ...: the two rows of a thread's scores, side by side
};

// kWarps warps each take 32 keys at a time. A transposing 16-bit load gives a lane two keys of two features, and byte
// permutes make that four keys of one. Loads go in batches of kBatch, as each takes as long as a batch's stores.
template <KeyOrder kOrder, int kWarps, int kBatch, int kFeatures, int kKeys>
DEVICE void transpose_keys(Tile<kFeatures> to, Tile<kKeys> from, int warp) {
  constexpr int kChunks = kFeatures / 16;
  constexpr u32 kOtherFeature = 0x1111;
  const int lane = lane_index();
  // The upper four rows of a matrix take the odd feature where the lower take the even, against bank conflicts.
  const u32 selector = u32(kOrder) ^ (lane / 16 ? kOtherFeature : 0);
  const int feature = lane % 8 * 2 + (lane / 4 % 2 ^ lane / 8 % 2);
#pragma unroll 1
  for (int group = warp; group < kKeys / 32; group += kWarps) {
    const u32 source = from.chunk(group * 32 + lane, 0), target = to.chunk(feature, group * 2 + lane / 16);
#pragma unroll
    for (int first = 0; first < kChunks; first += kBatch) {
      u32 in[kBatch][4];
#pragma unroll
      for (int chunk = first; chunk < lesser(first + kBatch, kChunks); ++chunk)  // swizzled, a step is an exclusive or
        ptx::load_matrices<true>(in[chunk - first], (source ^ chunk % 8 * 16) + chunk / 8 * from.kPanelStride);
#pragma unroll
      for (int chunk = first; chunk < lesser(first + kBatch, kChunks); ++chunk) {
        u32 out[4], *pairs = in[chunk - first];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          out[i] = ptx::permute_bytes(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], selector ^ i % 2 * kOtherFeature);
        ptx::store_matrices<false>(target + chunk * 16 * kPanelBytes, out);
      }
    }
  }
}
