// Merges the splits of a row's keys into O and the row's other outputs.
//
// The time goes to waiting for memory, so the work is spread thin: `p.sharers` neighbouring lanes share kWidth features
// of one row, and each loads a few splits at once.
#pragma once

#include "common/forward_rows.h"

constexpr int kWidth = Cfg::kWidth, kPieces = Features::kDimV / kWidth;

struct alignas(4 * kWidth) Piece {
  float at[kWidth];
};

struct Partial {
  RowTotal total;
  Piece output;

  DEVICE void merge(const Partial& other) {
    float top = fmaxf(total.max, other.total.max), reference = top == -infinity() ? 0.f : top;
    float mine = fast_exp(total.max - reference), theirs = fast_exp(other.total.max - reference);
    total = {top, mine * total.sum + theirs * other.total.sum};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) output.at[i] = mine * output.at[i] + theirs * other.output.at[i];
  }

  DEVICE Partial of_lane(int mask) const {
    Partial other{{shuffle_xor(total.max, mask), shuffle_xor(total.sum, mask)}};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) other.output.at[i] = shuffle_xor(output.at[i], mask);
    return other;
  }
};

DEVICE void run(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  u32 sharer = thread_index() % p.sharers, rows = a.batch * a.heads * a.seq_q;
  u64 unit = u64(block_index()) * (Cfg::kThreads / p.sharers) + thread_index() / p.sharers;
  u32 row = lesser<u64>(unit / kPieces, rows - 1), piece = unit % kPieces;
  int query = row % a.seq_q, head = row / a.seq_q % a.heads;
  Sequence sequence = sequence_of(a, row / a.seq_q / a.heads);
  bool writes = sharer == 0 && unit / kPieces < rows;
  OutputScale scale(a, p.rows);
  PartialRow stored(a, p.splits, sequence.batch, head, query, 0);
  auto* o = row_of<Cfg::Output>(p.o, sequence.batch, head, query) + piece * kWidth * p.o.stride[3];
  int splits = query < sequence.len_q ? p.splits.count : 0;
  wait_for_previous_kernel();

  const Partial nothing{{-infinity(), 0.f}};
  Partial sum = nothing;
#pragma unroll 1
  for (int first = sharer; first < splits; first += Cfg::kBatch * p.sharers) {
    Partial batch[Cfg::kBatch];
#pragma unroll
    for (int i = 0; i < Cfg::kBatch; ++i) {
      int split = first + i * p.sharers;
      batch[i] = nothing;
      if (split < splits) batch[i] = {stored.total[split], reinterpret_cast<const Piece*>(stored.output)[split * kPieces + piece]};
    }
#pragma unroll
    for (int i = 0; i < Cfg::kBatch; ++i) sum.merge(batch[i]);
  }
#pragma unroll 1
  for (int mask = 1; mask < p.sharers; mask *= 2) sum.merge(sum.of_lane(mask));

  float normaliser = finish_row(a, p.rows, sequence, head, query, sum.total, writes && piece == 0), amax = 0.f;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    float output = sum.output.at[i] * normaliser * scale.value;
    amax = fmaxf(amax, fabsf(output));
    if (writes && query < stored_rows(p.o, sequence.len_q, a.seq_q)) o[i * p.o.stride[3]] = from_float<Cfg::Output>(output * scale.storage);
  }
  if (Features::kFp8) raise_amax(p.rows.amax_s, normaliser), raise_amax(p.rows.amax_o, amax);
}
