// The pass before an FP8 forward kernel with Cfg::kTransposedV. A block transposes one tile of V, and leaves it in the
// workspace just as the main kernel wants it in shared memory. Where many items read a tile, that costs less than
// having each transpose it.
#pragma once

#include "hopper/forward_producer.h"

constexpr int kPassWarps = 4;

DEVICE void run(const ForwardParams& p) {
  const AttentionArgs& a = p.attention;
  allow_next_kernel();
  const int heads = a.heads / a.v_group, tiles = transposed_tiles(a), warp = warp_index();
  Work work{sequence_of(a, block_index() / heads / tiles), block_index() % heads * a.v_group};
  work.keys.token = block_index() / heads % tiles * Cfg::kKeys;

  StoredVRing stored;
  Landing landing;
  if (thread_index() == 0) stored.init(1, 1), landing.init(1, 1);
  publish_barriers();
  if (warp == 0) load_v_tile(p, stored, landing, work);
  stored.wait_full();
  const u32 transposed = VRing().address();
  transpose_v<kPassWarps>({transposed}, {stored.address()}, warp);
  ptx::fence_async_shared();
  sync_block();
  if (thread_index() == 0) {
    ptx::bulk_store(transposed_tile(p, work), transposed, Shared::V::kStageBytes);
    ptx::bulk_commit();
    ptx::bulk_wait<0>();
  }
  wait_for_previous_kernel();  // the main kernel waits for this launch alone, so it must outlast the one before
}
