// Converts the sums of dq.h to dQ, where key tiles added to them in any order. A block owns a query tile of one head.
#pragma once

#include "hopper/dq.h"

DEVICE void run(const BackwardParams& p) {
  const AttentionArgs& a = p.attention;
  int tiles = ceil_div(a.seq_q, kStream), block = block_count() - 1 - block_index();  // the latest sums are in L2
  Step step{{block / a.heads % tiles * kStream, 1}, block % a.heads};
  Sequence sequence = sequence_of(a, block / a.heads / tiles);
  DqPiece piece{warp_index() / 4};
  int strips = strips_in(sequence, step);
  const char* sum = DqSums(p, sequence).of(step, strips) + piece.offset(strips);
  const GradientWriter<kDq> writer(p, ScoreFunction(a).attn_scale);
  wait_for_previous_kernel();
  if (warp_index() % 4 >= piece.own_strips(strips)) return;
  DqPiece::Registers dq = {};
  piece.add(dq, reinterpret_cast<const Chunk*>(sum));
  piece.store(p, sequence, step, dq, writer);
  writer.finish();
}
