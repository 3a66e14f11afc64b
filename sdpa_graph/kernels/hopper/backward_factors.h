// The factors of the products that give dQ, dK and dV.
//
// FP8 products sum with a short mantissa, which a head dim's or a tile's worth of terms can bear and a sequence's
// cannot. So S, dP and a key tile's share of dQ are FP8 products, and sums that stay in registers for a whole item are
// fp16 ones. For those the consumers widen the streamed tiles, and round P and dS to FP8 and back. Widening is exact.
#pragma once

#include "hopper/backward_work.h"
#include "hopper/transpose.h"
#include "hopper/widen.h"

using ScoreOperand = u32[kStream / 4];                    // P or dS, as the left operand of a product
using StoredScores = u32[kStream * sizeof(Element) / 8];  // the same in their own type, in the accumulator's order

// A tile as a gradient's product reads it. If `Region` has no stages, that is the tile as it was loaded. Otherwise the
// consumer warps each make a share of it, with Form::convert.
//
// It needs no barriers besides the warpgroups' turns. Both make their shares before they pass a step's first turn, and
// read the tile in its second. Two stages are enough: a warpgroup that has had a step's second turn knows that the
// other has finished the step before.
template <class Region, class Form> class FactorTile {
 public:
  DEVICE void prepare(u32 loaded, int warp) {
    if constexpr (Region::kStages > 0) ring.advance(), Form::convert(ring.address(), loaded, warp);
  }
  // ptx::fence_async_shared must come between the second turn's start and a product that reads this.
  template <int kRows> DEVICE Tile<kRows> of(Tile<kRows> loaded) const {
    return Region::kStages > 0 ? Tile<kRows>{ring.address()} : loaded;
  }

 private:
  Ring<Region> ring;
};

template <class Stored, int kRows, int kFeatures> struct Widened {
  static DEVICE void convert(u32 to, u32 from, int warp) {
    widen_tile<Stored, kRows, kFeatures, kConsumerWarps>(to, from, warp);
  }
};

// K, for an FP8 product with dS. Its 128 keys are work for four warps. The second warpgroup's take it: the first has
// finished the item before when they get their turn, so one stage is enough.
struct TransposedKeys {
  static constexpr int kFeatures = round_up(Features::kDimQk, 64);  // dq.h splits them evenly
  static DEVICE void convert(u32 to, u32 from, int warp) {
    transpose_keys<KeyOrder::kAlternating, kConsumerWarps, 1>(Tile<kFeatures>{to}, Tile<kKeys>{from}, warp ^ 4);
  }
};

using QFactor = FactorTile<Shared::FactorQ, Widened<Element, kQueries, Features::kDimQk>>;
using DoFactor = FactorTile<Shared::FactorDO, Widened<OutputGradient, kQueries, Features::kDimV>>;
using KFactor =
    FactorTile<Shared::FactorK, Choose<Cfg::kFusedDq, TransposedKeys, Widened<Element, kKeys, Features::kDimQk>>>;

// Rounds P and dS to the operands of products. In FP8 it also finds the amax of dS.
class ScoreRounding {
 public:
  float dp_scale;  // as `to_score_gradients` takes it

  DEVICE ScoreRounding(const BackwardParams& p, float attn_scale) : dp_scale(dropout_scale(p.attention)) {
    if (!Features::kFp8) return;
    p_to_storage = dp_scale * as_float(p.attention.fp8.scale_s);
    ds_to_storage = attn_scale * as_float(p.fp8.dp.scale);
    dp_scale *= as_float(p.fp8.descale_do) * as_float(p.attention.fp8.descale_v);
  }

  DEVICE void probabilities(ScoreOperand& operand, const float (&kept)[kStream / 2]) const {
    StoredScores stored;
    round<Element>(operand, stored, kept, p_to_storage);
  }

  DEVICE void gradients(ScoreOperand& operand, StoredScores& stored, const float (&ds)[kStream / 2]) {
    round<OutputGradient>(operand, stored, ds, ds_to_storage);
    if (!kFindsAmax) return;
#pragma unroll
    for (int i = 0; i < kStream / 2; i += 2) amax = fmaxf(amax, fmaxf(fabsf(ds[i]), fabsf(ds[i + 1])));
  }

  DEVICE void finish(const BackwardParams& p, float attn_scale) const {
    if (kFindsAmax) raise_amax(p.fp8.dp.amax, amax * fabsf(attn_scale));
  }

 private:
  static constexpr bool kFindsAmax = Features::kFp8 && Cfg::kKeyGradient;

  template <class T>
  static DEVICE void round(ScoreOperand& operand, StoredScores& stored, const float (&x)[kStream / 2], float scale) {
    if constexpr (Features::kFp8) {
      auto pair = [&](int i) { return pack2<T>(x[2 * i] * scale, x[2 * i + 1] * scale); };
#pragma unroll
      for (int i = 0; i < kStream / 8; ++i) {
        stored[i] = pair(2 * i) | pair(2 * i + 1) << 16;
        operand[2 * i] = widen_pair<T>(stored[i], 0), operand[2 * i + 1] = widen_pair<T>(stored[i], 1);
      }
    } else {
      narrow<T>(operand, x), narrow<T>(stored, x);
    }
  }

  float p_to_storage, ds_to_storage, amax = 0.f;
};
