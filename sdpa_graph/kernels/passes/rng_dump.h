// Writes 1 for each score that dropout keeps, else 0. Blocks take rows in turn.
#pragma once

#include "common/dropout.h"

DEVICE void run(const RngDumpParams& p) {
  const AttentionArgs& a = p.attention;
  for (i64 row = block_index(); row < i64(a.batch) * a.heads * a.seq_q; row += block_count()) {
    int query = row % a.seq_q, head = row / a.seq_q % a.heads, batch = row / a.seq_q / a.heads;
    DropoutStream stream(a.dropout, batch, head);
    for (int key = thread_index(); key < a.seq_kv; key += Cfg::kThreads) {
      bool kept = true;
      if (Features::kRandomDropout)
        kept = stream.keeps(stream.block_of(query), query & 8, stream.block_of(key), key & 8, a.dropout.threshold);
      if (Features::kMaskDropout)
        kept = to_float(score_element<Features::DropoutElement>(a, a.dropout.mask, {batch, head, query, key})) != 0.f;
      dense_element<Cfg::Output>(p.dump, batch, head, query, key) = from_float<Cfg::Output>(kept);
    }
  }
}
