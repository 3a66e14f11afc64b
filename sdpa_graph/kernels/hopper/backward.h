// What every pass of attention's backward shares. The main loop is in backward_keys.h for a pass that owns the keys
// (dK, dV, and perhaps dQ with them), and in backward_queries.h for one that owns the queries (dQ alone).
//
// A block stays on its multiprocessor and takes items in turn. An item is a tile of 128 resident tokens, 64 for each of
// two consumer warpgroups, whose gradients stay in registers while the other side's tiles stream past. Each streamed
// tile is a step: two batches of products, with the softmax's arithmetic between them. The warpgroups take turns to
// start their products, so that one's arithmetic runs under the other's products.
#pragma once

#include "hopper/backward_producer.h"
#include "hopper/backward_scores.h"

template <class Consumer> DEVICE void run_pass(const BackwardParams& p) {
  if (thread_index() == 0) {
    ptx::prefetch_map(p.k.map), ptx::prefetch_map(p.v.map), ptx::prefetch_map(p.q.map), ptx::prefetch_map(p.d_o.map);
    WorkMailbox().init(1, kConsumerWarps + Cfg::kFusedDq * kWarpgroups);
    KRing().init(1, kConsumerWarps), VRing().init(1, kConsumerWarps);
    // A streamed Q or dO also waits for its shifts or deltas.
    QRing().init(1 + Cfg::kOwnsKeys, kConsumerWarps), DoRing().init(1 + Cfg::kKeyGradient, kConsumerWarps);
    BiasRing().init(1, kConsumerWarps);
    DsRing().init(kConsumerWarps, 1);
    Landing().init(1, 1);
    for (int w = 0; w < kWarpgroups; ++w) Outbox(w).init(4, 1), SumArrival(w).init(1, 1), HandoverMailbox(w).init(1, 1);
  }
  // The first pass waits for the deltas. A later one starts only after that, and needs nothing of the passes before it.
  if (p.is_first_pass) wait_for_previous_kernel();
  allow_next_kernel();
  publish_barriers();
  specialise([&](int warp) { produce(p, warp); }, [&](int warpgroup) { Consumer(p, warpgroup).run(); });
}
