// Keeps long sums right in FP8, by moving O from the accumulator to a carry every Cfg::kSegmentTiles tiles.
//
// FP8 wgmma sums with a short mantissa, so it drops terms that are far below the accumulator: a long sum would stop
// growing, and the keys after a dominant one would count for nothing. The softmax goes on across a flush, but may then
// lower its reference (see softmax.h), so that those keys' weights do not round to 0 either.
#pragma once

#include "hopper/forward_carry.h"

constexpr bool kFlushes = Cfg::kSegmentTiles > 0 && Features::kFp8;

// A carry of half the size, for Cfg::kShortCarry. It takes only O's leading bits, as bf16, and the rest stays in the
// accumulator, so nothing is rounded away. That rest is up to 1/256 of the sum, which at 65,536 keys is as large as a
// flush's own terms. So it serves no longer rows.
class ShortCarry {
 public:
  enum Use { kFirstFlush, kLaterFlush, kEnd };

  // Adds what is saved to `o`, times a weight for each line, and then saves the leading bits.
  template <Use kUse> static DEVICE void exchange(OutputRegisters& o, const float (&weight)[2]) {
    const u32 thread = consumer_thread();
#pragma unroll
    for (int n = 0; n < Features::kDimV / 16; ++n) {
      Chunk& saved = shared_as<Chunk>(Shared::Carry::kOffset + n * Shared::Carry::kStageBytes)[thread];
      Chunk pairs = kUse == kFirstFlush ? Chunk{} : saved;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float &x = o[8 * n + 2 * i], &y = o[8 * n + 2 * i + 1];
        u32& pair = pairs.word[i];
        if (kUse != kFirstFlush) x = fmaf(low(pair), weight[i % 2], x), y = fmaf(high(pair), weight[i % 2], y);
        if (kUse != kEnd) pair = pack2<bf16>(x, y), x -= low(pair), y -= high(pair);
      }
      if (kUse != kEnd) saved = pairs;
    }
  }

 private:
  static DEVICE float low(u32 pair) { return bit_cast<float>(pair << 16); }
  // Clearing the other half would take an instruction. It does no harm as further bits, since it is subtracted too.
  static DEVICE float high(u32 pair) { return bit_cast<float>(pair); }
};

class FlushedOutput {
 public:
  DEVICE explicit FlushedOutput(char* workspace) : workspace(workspace) {}

  // Counts a tile that is not its item's first, and says whether O must be flushed before that tile's P V.
  DEVICE bool count_tile() { return kFlushes && ++tiles % Cfg::kSegmentTiles == 0; }

  // The carry is not rescaled with O, but when it is next read.
  DEVICE void rescale(const float (&factor)[2]) {
    if (kFlushes) weight[0] *= factor[0], weight[1] *= factor[1];
  }

  // Says whether anything is left in `o`. If not, the next product must overwrite it.
  DEVICE bool flush(OutputRegisters& o) {
    const bool is_first = tiles == Cfg::kSegmentTiles;
    if constexpr (Cfg::kShortCarry) {
      if (is_first) ShortCarry::exchange<ShortCarry::kFirstFlush>(o, weight);
      else ShortCarry::exchange<ShortCarry::kLaterFlush>(o, weight);
    } else {
      const Carry carry(workspace);
      if (is_first) carry.save(o);
      else carry.absorb(o, weight);
    }
    weight[0] = weight[1] = 1.f;
    return Cfg::kShortCarry;
  }

  // Ends an item: adds all that was flushed to `o`.
  DEVICE void restore(OutputRegisters& o) {
    if (kFlushes && tiles >= Cfg::kSegmentTiles) {
      if (Cfg::kShortCarry) ShortCarry::exchange<ShortCarry::kEnd>(o, weight);
      else Carry(workspace).add_to(o, weight);
    }
    tiles = 0;
  }

 private:
  char* workspace;
  u32 tiles = 0;
  float weight[2] = {1.f, 1.f};
};
