// From a warpgroup's accumulator to rows in global memory.
#pragma once

#include "common/tensor.h"
#include "hopper/tile.h"

constexpr int kScratchBytes = 256;  // for each consumer warp

// Stores line `line` of each thread, times `scale`, to `row`, unless that is null; only `columns` of it, a multiple of 8.
// Rows are contiguous and aligned to 16 bytes.
//
// A thread holds pairs, and so would write half a sector at a time. Narrow types therefore pass through the warp's
// scratch, from which each of a row's four threads takes 8 whole columns.
template <class T, int kRegisters>
DEVICE void store_line(T* row, const float (&x)[kRegisters], int line, float scale, int columns = 2 * kRegisters) {
  constexpr int kGroups = kRegisters / 4;
  int lane = warpgroup_thread() % kWaveSize, quad = lane % 4;
  if constexpr (sizeof(T) == 4) {
    struct alignas(8) Pair { T at[2]; };
#pragma unroll
    for (int j = 0; j < kGroups; ++j)
      if (row && 8 * j < columns)
        reinterpret_cast<Pair*>(row)[4 * j + quad] = {x[4 * j + 2 * line] * scale, x[4 * j + 2 * line + 1] * scale};
  } else {
    auto pair = [&](int j) { return j < kGroups ? pack2<T>(x[4 * j + 2 * line] * scale, x[4 * j + 2 * line + 1] * scale) : 0; };
    auto slot = [](int r, int half) { return r * 32 + (half ^ r / 4) * 16; };  // free of bank conflicts both ways
    int scratch = Shared::Scratch::kOffset + thread_index() / kWaveSize % Shared::Scratch::kStages * kScratchBytes;
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      Chunk chunk;
#pragma unroll
      for (int round = 0; round < 2; ++round) {
        ptx::store_two_matrices(shared_at(scratch + slot(lane % 8, lane / 8 % 2)), pair(first + 2 * round), pair(first + 2 * round + 1));
        ptx::sync_warp();
        if (round == 0 || quad / 2) chunk = *shared_as<Chunk>(scratch + slot(lane / 4, quad % 2));
        ptx::sync_warp();
      }
      if (!row || 8 * (first + quad) >= columns) continue;
      if constexpr (sizeof(T) == 2) {
        reinterpret_cast<Chunk*>(row)[first + quad] = chunk;
      } else {
        u32 low = ptx::permute_bytes(chunk.word[0], chunk.word[1], 0x5410), high = ptx::permute_bytes(chunk.word[2], chunk.word[3], 0x5410);
        reinterpret_cast<u64*>(row)[first + quad] = u64(high) << 32 | low;
      }
    }
  }
}
