// Merges the splits of a row's keys into O and the row's other outputs. A block owns a row, a thread a feature.
#pragma once

#include "common/forward_rows.h"

DEVICE void run(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  int query = block_index() % a.seq_q, head = block_index() / a.seq_q % a.heads;
  Sequence sequence = sequence_of(a, block_index() / a.seq_q / a.heads);
  OutputScale scale(a, p.rows);
  PartialRow partial(a, p.splits, sequence.batch, head, query, 0);
  int feature = lesser(thread_index(), Features::kDimV - 1);
  auto* o = row_of<Cfg::Output>(p.o, sequence.batch, head, query) + feature * p.o.stride[3];
  wait_for_previous_kernel();

  // The time goes to waiting for memory, so a batch of splits is loaded before any is used.
  constexpr int kBatch = 16;
  int splits = query < sequence.len_q ? p.splits.count : 0;
  RowTotal total{-infinity(), 0.f};
  float output = 0.f;
  for (int first = 0; first < splits; first += kBatch) {
    RowTotal totals[kBatch];
    float outputs[kBatch], top = total.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int split = lesser(first + i, splits - 1);
      totals[i] = partial.total[split];
      outputs[i] = partial.output[split * Features::kDimV + feature];
      top = fmaxf(top, totals[i].max);
    }
    float reference = top == -infinity() ? 0.f : top, rescale = fast_exp(total.max - reference);
    total = {top, total.sum * rescale};
    output *= rescale;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float weight = first + i < splits ? fast_exp(totals[i].max - reference) : 0.f;
      total.sum += weight * totals[i].sum;
      output += weight * outputs[i];
    }
  }

  float normaliser = finish_row(a, p.rows, sequence, head, query, total, thread_index() == 0);
  output *= normaliser * scale.value;
  if (thread_index() == feature && query < stored_rows(p.o, sequence.len_q, a.seq_q))
    *o = from_float<Cfg::Output>(output * scale.storage);
  if (Features::kFp8) raise_amax(p.rows.amax_s, normaliser), raise_amax(p.rows.amax_o, fabsf(output));
}
