// `hopper_fwd`: O = softmax(scores(Q K^T)) V, with a static work list and tiles that the copy engine loads.
//
// A block stays on its multiprocessor and takes items in turn: 64 rows of Q for each consumer warpgroup, against a run
// of key tiles. forward_consumer.h has the main loop, and forward_producer.h the warps that feed it.
#pragma once

#include "hopper/forward_consumer.h"
#include "hopper/forward_producer.h"

DEVICE void run(const ForwardParams& p) {
  if (thread_index() == 0) {
    ptx::prefetch_map(p.k.map), ptx::prefetch_map(p.q.map), ptx::prefetch_map(p.v.map);
    WorkMailbox().init(1, kConsumerWarps + kListeningWarps);
    for (int w = 0; w < Cfg::kWarpgroups; ++w) QRing(w).init(1, 4);
    KRing().init(1, kConsumerWarps);
    StoredVRing().init(1, kTransposingWarps);
    VRing().init(greater(kTransposingWarps, 1), kConsumerWarps);
    BiasRing().init(1, kConsumerWarps);
    Landing().init(1, 1);
  }
  publish_barriers();
  if (Features::kSparse) wait_for_previous_kernel();  // which lists the tiles
  if ((Cfg::kSplit && !Features::kFp8) || (Cfg::kTail && p.tail.items)) allow_next_kernel();
  specialise([&](int warp) { produce(p, warp); }, [&](int warpgroup) { Consumer(p, warpgroup).run(); });
}
