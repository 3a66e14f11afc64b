// A softmax that exponentiates first and checks afterwards.
//
// Looking for a tile's maximum delays every exponential, and those set the pace at small head dims. So a tile is tried
// against the reference as it stands, and checked through the sums that are needed anyway. Few tiles fail.
#pragma once

#include "common/softmax.h"

// 2^(254 t - 127) for t clamped to [0, 1], by a cubic on the FMA units, to 1e-4. It is exactly 0 at t = 0.
DEVICE float exp2_by_polynomial(float t) {
  constexpr float kRounder = 12582912.f - 127;  // adding 1.5 * 2^23 leaves a rounded integer in the low bits
  t = fminf(fmaxf(t, 0.f), 1.f);
  float rounded = fmaf(t, 254.f, kRounder);
  float fraction = fmaf(t, 254.f, kRounder - rounded);
  float power = fmaf(fmaf(fmaf(0.05500893f, fraction, 0.24221096f), fraction, 0.69328293f), fraction, 1.f);
  return bit_cast<float>(bit_cast<u32>(power) + (bit_cast<u32>(rounded) << 23));
}

template <class Layout, int kGainLog2> class SpeculativeSoftmax : public OnlineSoftmax<Layout, kGainLog2> {
  using Base = OnlineSoftmax<Layout, kGainLog2>;
  static constexpr int kLines = Layout::kLines;
  static constexpr float kGain = 1 << kGainLog2;
  static constexpr int kGroup = 4;  // probabilities that are checked by their sum: so few that it rarely exceeds the slack

 public:
  // Fills `p` from `s`, and calls midway() after kEarly scores of each line. Then `accept` must follow.
  template <int kEarly, class Midway, class Late> DEVICE void attempt(Scores<Layout>& p, const Scores<Layout>& s, float unit, Midway midway, Late late) {
    float group[kLines] = {};
    for_each_score<Layout>([&](int l, int e, int i) {
      if (e == kEarly && l == 0) midway();
      if (e == Layout::kPerLine - 4 * (Cfg::kExpTurns - 1) && l == 0) late();
      if (Cfg::kPolynomial && ScoreFunction::kFolded && e % greater(Cfg::kPolynomial, 1) == 1)
        p[i] = exp2_by_polynomial(fmaf(s[i], unit * kLog2e / 254, (127 - this->shift[l]) / 254));
      else p[i] = this->probability(s[i], l, unit);
      if (e < kEarly || Cfg::kExpTurns > 1) ptx::pin(p[i]);
      if (e == 0) tried_sum[l] = this->sum[l], tried_peak[l] = Features::kExactMax ? bit_cast<int>(peak[l]) : 0;
      group[l] = e % kGroup ? group[l] + p[i] : p[i];
      if (e % kGroup == kGroup - 1) tried_sum[l] += group[l];
      // Positive floats order as their bits do, and integers have a three-way maximum.
      if (Features::kExactMax || e % kGroup == kGroup - 1) tried_peak[l] = greater(tried_peak[l], bit_cast<int>(Features::kExactMax ? p[i] : group[l]));
    });
    if (kEarly >= Layout::kPerLine) midway();
  }

  // Whether the attempt stands. If not, the scores need `move_max` and `exponentiate`. It is the same across the warp.
  DEVICE bool accept() {
    if (wave_any(greater(tried_peak[0], tried_peak[1]) > bit_cast<int>(kSlack * kGain) || !this->may_lag)) return false;
#pragma unroll
    for (int l = 0; l < kLines; ++l) this->sum[l] = tried_sum[l], peak[l] = bit_cast<float>(tried_peak[l]);
    return true;
  }

  template <bool kFirst = false> DEVICE void move_max(Scores<Layout>& s, float unit) {
    Base::template move_max<kFirst>(s, unit);
#pragma unroll
    for (int l = 0; l < kLines; ++l) peak[l] = kFirst ? kGain : fmaxf(peak[l] * this->rescale[l], kGain);
  }

  // The row's total, with its true maximum if that is wanted. `weight` takes the outputs so far to the same scale.
  DEVICE RowTotal total(int line, float unit, float& weight) const {
    RowTotal total = Base::total(line, unit);
    weight = Features::kExactMax ? fast_reciprocal(Layout::max_across(peak[line])) : 1.f / kGain;
    if (Features::kExactMax) total.max -= fast_log2(weight * kGain) * kLn2;
    return {total.max, total.sum * weight};
  }

 private:
  float peak[kLines];  // the largest probability, if Features::kExactMax
  float tried_sum[kLines];
  int tried_peak[kLines];
};
