// From a tile as memory holds it to the tile that wgmma multiplies, where the two differ. Producer warps do this.
#pragma once

#include "hopper/forward_work.h"
#include "hopper/transpose.h"
#include "hopper/widen.h"

// A warp does its share of the next tile, with convert(to, from).
template <class To, class From, class Convert>
DEVICE void convert_tile(Ring<To>& to, Ring<From>& from, Convert convert) {
  from.wait_full();
  to.wait_empty();
  convert(to.address(), from.address());
  ptx::fence_async_shared();
  to.mark_full();
  to.advance();
  from.release();
}

// 8-bit wgmma wants V with its keys contiguous, and in the order in which `narrow` leaves P.
template <int kWarps> DEVICE void transpose_v(Tile<Features::kDimV> to, Tile<Cfg::kKeys> from, int warp) {
  transpose_keys<KeyOrder::kPairs, kWarps, Cfg::kProducerRegisters == 24 ? 2 : 4>(to, from, warp);
}
