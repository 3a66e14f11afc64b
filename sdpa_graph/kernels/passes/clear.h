// Zeroes a few regions of whole 32-bit words: counters, amaxes and accumulators.
#pragma once

DEVICE void run(const ClearParams& p) {
  allow_next_kernel();
  i64 first = i64(block_index()) * Cfg::kThreads + thread_index(), step = i64(block_count()) * Cfg::kThreads;
  for (const RegionArg& region : p.regions)
    for (i64 i = first; i < region.words; i += step) reinterpret_cast<u32*>(region.start)[i] = 0;
}
