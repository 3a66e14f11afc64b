// The pass before the backward kernels: writes rowsum(dO * O) for each live row, and zeroes part of the workspace.
// A block owns kRows queries of one head. kLanes neighbouring threads share a row.
#pragma once

#include "common/backward_rows.h"

constexpr int kWidth = Cfg::kChunked ? kPerChunk<Cfg::Output> : 1;  // elements that a thread loads at once
constexpr int kRowsAtOnce = Cfg::kThreads / Cfg::kLanes;
constexpr int kRowsPerThread = Cfg::kRows / kRowsAtOnce;

template <class T> struct alignas(kWidth * sizeof(T)) Piece {
  T at[kWidth];
};

DEVICE void run(const DeltaParams& p) {
  const AttentionArgs& a = p.attention;
  allow_next_kernel();

  // Last batch entry first, so that what the main kernel starts with is still in the cache.
  int block = block_count() - 1 - block_index(), tiles = ceil_div(a.seq_q, Cfg::kRows);
  int head = block % a.heads, first = block / a.heads % tiles * Cfg::kRows + thread_index() / Cfg::kLanes;
  Sequence sequence = sequence_of(a, block / a.heads / tiles);
  const auto* o = row_of<Cfg::Output>(p.o, sequence.batch, head, 0);
  const auto* d_o = row_of<Cfg::Gradient>(p.d_o, sequence.batch, head, 0);

  float sums[kRowsPerThread] = {};
  if (first < sequence.len_q) {
#pragma unroll 2
    for (int feature = thread_index() % Cfg::kLanes * kWidth; feature < Features::kDimV;
         feature += Cfg::kLanes * kWidth) {
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) {
        int query = lesser(first + r * kRowsAtOnce, sequence.len_q - 1);
        auto x = *reinterpret_cast<const Piece<Cfg::Output>*>(o + query * p.o.stride[2] + feature * p.o.stride[3]);
        auto y =
            *reinterpret_cast<const Piece<Cfg::Gradient>*>(d_o + query * p.d_o.stride[2] + feature * p.d_o.stride[3]);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[r] += to_float(x.at[i]) * to_float(y.at[i]);
      }
    }
  }

  float descale = Features::kFp8 ? as_float(p.descale_o) * as_float(p.descale_do) : 1.f;
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    for (int mask = Cfg::kLanes / 2; mask; mask /= 2) sums[r] += shuffle_xor(sums[r], mask);
    int query = first + r * kRowsAtOnce;
    if (thread_index() % Cfg::kLanes == 0 && query < sequence.len_q)
      *delta_of(a, p.deltas, sequence.batch, head, query) = sums[r] * descale;
  }

  for (i64 i = i64(block_index()) * Cfg::kThreads + thread_index(); i < p.zeroed_chunks;
       i += i64(block_count()) * Cfg::kThreads)
    reinterpret_cast<Chunk*>(p.zeroed)[i] = Chunk{};
  if (block == 0) wait_for_previous_kernel();  // the next launch waits for this one alone
}
