// Merges the splits of every row, which the launch before wrote.
#pragma once

#include "common/combine.h"

DEVICE void run(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  u64 thread = u64(block_index()) * Cfg::kThreads + thread_index();
  combine(a, p.merge, 0, a.batch * a.heads * a.seq_q, thread, [] { wait_for_previous_kernel(); });
}
