// Merges the splits of a row's keys into O and the row's other outputs.
//
// The time goes to waiting for memory, so the work is spread thin: `sharers` neighbouring lanes share one piece of a
// row, and each loads a few splits at once.
#pragma once

#include "common/divisor.h"
#include "common/forward_rows.h"

constexpr int kPieceWidth = Cfg::kPieceWidth, kPieces = Features::kDimV / kPieceWidth;

struct alignas(4 * kPieceWidth) Piece {
  float at[kPieceWidth];
};

struct Partial {
  RowTotal total;
  Piece output;

  DEVICE void merge(const Partial& other) {
    float top = fmaxf(total.max, other.total.max), reference = top == -infinity() ? 0.f : top;
    float mine = fast_exp(total.max - reference), theirs = fast_exp(other.total.max - reference);
    total = {top, mine * total.sum + theirs * other.total.sum};
#pragma unroll
    for (int i = 0; i < kPieceWidth; ++i) output.at[i] = mine * output.at[i] + theirs * other.output.at[i];
  }

  DEVICE Partial of_lane(int mask) const {
    Partial other{{shuffle_xor(total.max, mask), shuffle_xor(total.sum, mask)}};
#pragma unroll
    for (int i = 0; i < kPieceWidth; ++i) other.output.at[i] = shuffle_xor(output.at[i], mask);
    return other;
  }
};

// One thread's part in merging `rows` rows from `first_row` on, as numbered by (batch, head, query). The work needs
// rows * kPieces * sharers threads; a whole wave calls this together. Once wait() returns, the splits are written.
template <class Wait> DEVICE void combine(const AttentionArgs& a, const CombineArg& c, u32 first_row, u32 rows, u64 thread, Wait wait) {
  u32 sharers = 1 << c.sharers_log2, sharer = thread & sharers - 1;
  u64 unit = thread >> c.sharers_log2;
  u32 piece = unit % kPieces, query = first_row + lesser<u64>(unit / kPieces, rows - 1), head = divide(query, c.queries);
  Sequence sequence = sequence_of(a, divide(head, c.heads));
  bool writes = sharer == 0 && unit / kPieces < rows;
  OutputScale scale(a, c.rows);
  PartialRow stored(a, c.splits, sequence.batch, head, query, 0);
  auto* o = row_of<Cfg::Output>(c.o, sequence.batch, head, query) + piece * kPieceWidth * c.o.stride[3];
  int splits = query < sequence.len_q && unit / kPieces < rows ? c.splits.count : 0;
  wait();

  const Partial nothing{{-infinity(), 0.f}};
  Partial sum = nothing;
#pragma unroll 1
  for (int first = sharer; first < splits; first += Cfg::kSplitsAtOnce * sharers) {
    Partial batch[Cfg::kSplitsAtOnce];
#pragma unroll
    for (int i = 0; i < Cfg::kSplitsAtOnce; ++i) {
      int split = first + i * sharers;
      batch[i] = nothing;
      if (split < splits) batch[i] = {stored.total[split], reinterpret_cast<const Piece*>(stored.output)[split * kPieces + piece]};
    }
#pragma unroll
    for (int i = 0; i < Cfg::kSplitsAtOnce; ++i) sum.merge(batch[i]);
  }
#pragma unroll 1
  for (int mask = 1; mask < sharers; mask *= 2) sum.merge(sum.of_lane(mask));

  float normaliser = finish_row(a, c.rows, sequence, head, query, sum.total, writes && piece == 0), amax = 0.f;
#pragma unroll
  for (int i = 0; i < kPieceWidth; ++i) {
    float output = sum.output.at[i] * normaliser * scale.value;
    amax = fmaxf(amax, fabsf(output));
    if (writes && query < stored_rows(c.o, sequence.len_q, a.seq_q)) o[i * c.o.stride[3]] = from_float<Cfg::Output>(output * scale.storage);
  }
  if (Features::kFp8) raise_amax(c.rows.amax_s, normaliser), raise_amax(c.rows.amax_o, amax);
}
