// The online softmax of the forward pass, over lines that are queries.
#pragma once

#include "common/scores.h"

// A row's sum of exp(score - max). `max` is in natural-log units, and -inf if the row has seen nothing.
struct alignas(8) RowTotal {
  float max, sum;
};

// 2^(256 t - 127) for t clamped to [0, 1], by a cubic on the FMA units, to 1e-4. It is exactly 0 at t = 0.
DEVICE float exp2_by_polynomial(float t) {
  constexpr float kRounder = 12582912.f - 127;  // adding 1.5 * 2^23 leaves a rounded integer in the low bits
  t = fminf(fmaxf(t, 0.f), 1.f);
  float rounded = fmaf(t, 256.f, kRounder);
  float fraction = fmaf(t, 256.f, kRounder - rounded);
  float power = fmaf(fmaf(fmaf(0.05500893f, fraction, 0.24221096f), fraction, 0.69328293f), fraction, 1.f);
  return bit_cast<float>(bit_cast<u32>(power) + (bit_cast<u32>(rounded) << 23));
}

// With kLazy, the reference maximum stays until some score in the wave outgrows it by a factor of 3.5. Most tiles then
// need no shuffle and no rescaling. The factor is small so that a key that dominates its row still gets a weight of
// exactly 1, with no rounding error. Where the true maximum is wanted, laziness needs kTracksPeak, and a caller that
// applies `lag`. One exponential in kPolynomialEvery, if that is not 0, avoids the special-function unit.
template <class Layout, bool kLazy = true, int kPolynomialEvery = 0, bool kTracksPeak = false> class Softmax {
  static constexpr int kLines = Layout::kLines;
  static constexpr bool kMayLag = kLazy && (kTracksPeak || !Features::kExactMax);
  static constexpr float kSlackLog2 = 1.8f;  // a gain of 2^7 then stays below e4m3's 448

 public:
  // What the outputs so far must be multiplied by, when `step` returns true.
  float rescale[kLines];

  DEVICE void reset() {
#pragma unroll
    for (int l = 0; l < kLines; ++l) max[l] = peak[l] = -infinity(), sum[l] = 0.f;
    may_skip = false;
  }

  // Turns scores, in units of `unit`, into unnormalised probabilities. The result is the same across the wave.
  // kFirst says that this is the first tile since `reset`, and `gain_log2` multiplies the probabilities.
  template <bool kFirst = false> DEVICE bool step(Scores<Layout>& s, float unit, float gain_log2 = 0.f) {
    bool moves = follow<kFirst>(s, unit, gain_log2);
    exponentiate<kFirst>(s, unit, gain_log2);
    return moves;
  }

  // The two halves of `step`, for a caller that rescales between them.
  template <bool kFirst = false> DEVICE bool follow(Scores<Layout>& s, float unit, float gain_log2 = 0.f) {
    bool moves = kFirst || !kMayLag || !may_skip || outgrown(s);
    if (moves) move_max<kFirst>(s, unit * kLog2e, gain_log2);
    return moves;
  }

  template <bool kFirst = false> DEVICE void exponentiate(Scores<Layout>& s, float unit, float gain_log2 = 0.f) {
    float to_log2 = unit * kLog2e;
    for_each_score<Layout>([&](int l, int e, int i) {
      if (!ScoreFunction::kFolded) s[i] = fast_exp2(fmaf(s[i] - shift[l], kLog2e, gain_log2));
      else if (by_polynomial(e)) s[i] = exp2_by_polynomial(fmaf(s[i], to_log2 / 256, (127 - shift[l]) / 256));
      else s[i] = fast_exp2(fmaf(s[i], to_log2, -shift[l]));
      sum[l] = kFirst && e == 0 ? s[i] : sum[l] + s[i];
    });
  }

  DEVICE RowTotal total(int line, float unit) const {
    return {top_of(line) * unit, Layout::sum_across(sum[line]) * lag(line, unit)};
  }

  // What takes the outputs from the reference maximum to that of `total`.
  DEVICE float lag(int line, float unit) const {
    float top = top_of(line);
    return top == max[line] || !kTracksPeak ? 1.f : fast_exp2((max[line] - top) * unit * kLog2e);
  }

 private:
  DEVICE float top_of(int line) const { return kTracksPeak ? Layout::max_across(peak[line]) : max[line]; }

  static DEVICE constexpr bool by_polynomial(int e) { return kPolynomialEvery && e % greater(kPolynomialEvery, 1) == 1; }

  // Against a positive limit, floats compare as their bits do, and chips have a three-way integer maximum.
  DEVICE bool outgrown(const Scores<Layout>& s) {
    bool any = false;
#pragma unroll
    for (int l = 0; l < kLines; ++l) {
      int top = kTracksPeak ? bit_cast<int>(peak[l]) : limit[l];
#pragma unroll
      for (int e = 0; e < Layout::kPerLine; e += 2)
        top = max3(top, bit_cast<int>(s[Layout::index(l, e)]), bit_cast<int>(s[Layout::index(l, e + 1)]));
      any |= top > limit[l];
      peak[l] = bit_cast<float>(top);
    }
    return wave_any(any);
  }

  template <bool kFirst> DEVICE void move_max(Scores<Layout>& s, float to_log2, float gain_log2) {
    float top[kLines], reference[kLines];
    for_each_score<Layout>([&](int l, int e, int i) {
      top[l] = e ? fmaxf(top[l], s[i]) : kFirst ? s[i] : fmaxf(kTracksPeak ? peak[l] : max[l], s[i]);
    });
    bool huge = false, limits_hold = true;
#pragma unroll
    for (int l = 0; l < kLines; ++l) {
      top[l] = Layout::max_across(top[l]);
      reference[l] = top[l] == -infinity() ? 0.f : top[l];  // a row that has seen nothing must give 0, not NaN
      rescale[l] = fast_exp2((max[l] - reference[l]) * to_log2);
      sum[l] *= rescale[l];
      max[l] = peak[l] = top[l];
      shift[l] = ScoreFunction::kFolded ? fmaf(reference[l], to_log2, -gain_log2) : reference[l];
      huge |= ScoreFunction::kFolded && fabsf(shift[l]) > 2048.f;
      limit[l] = bit_cast<int>(fmaf(kSlackLog2, fast_reciprocal(to_log2), top[l]));
      limits_hold &= kTracksPeak ? top[l] >= 0.f : limit[l] > 0;
    }
    may_skip = kMayLag && !wave_any(huge || !limits_hold);
    // Folding leaves the rounding error of a huge shift in the exponent, so those rows subtract first.
    if (ScoreFunction::kFolded && !may_skip && wave_any(huge)) {
      for_each_score<Layout>([&](int l, int, int i) { s[i] -= reference[l]; });
#pragma unroll
      for (int l = 0; l < kLines; ++l) shift[l] = -gain_log2;
    }
  }

  float max[kLines], peak[kLines], sum[kLines], shift[kLines];
  int limit[kLines];
  bool may_skip;
};
