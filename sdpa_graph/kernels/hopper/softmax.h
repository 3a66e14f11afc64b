// A softmax that exponentiates first and checks afterwards.
//
// Looking for a tile's maximum delays every exponential, and those set the pace at small head dims. So a tile is tried
// against the reference as it stands, and checked through the sums that are needed anyway. Few tiles fail.
//
// In FP8 a weight far below the reference rounds to 0, though many such weights may matter together. So the first tile
// after a flush (forward_flush.h) also fails if it is faint, and the reference then falls to that tile's maximum.
#pragma once

#include "common/softmax.h"
#include "isa/ptx_sm90.h"

// With kExactMax, `total` gives a row's true maximum, and otherwise the reference, which may be lower.
template <class Layout, int kGainLog2, bool kExactMax>
class SpeculativeSoftmax : public OnlineSoftmax<Layout, kGainLog2> {
  using Base = OnlineSoftmax<Layout, kGainLog2>;
  static constexpr int kLines = Layout::kLines;
  static constexpr float kGain = 1 << kGainLog2;
  // How far a probability may exceed 1. A tile that fails costs its whole block half a step, but only a key that makes
  // it fail gets a weight of exactly 1, with no rounding error. In FP8 it is all that e4m3 has room for above the gain.
  static constexpr float kSlack = Features::kFp8 ? 448.f / kGain : 32.f;
  // Probabilities that are checked by their sum: so few that it rarely exceeds the slack.
  static constexpr int kGroup = 4;
  static constexpr int kRun = 8;  // see `try_scores`

 public:
  // Whether the next tile is worth an attempt. The same across the warp.
  DEVICE bool is_trusted() const { return this->may_lag; }

  // Call this after the first tile. Where a thread saw none of its keys, the row saw very few, and the next tile would
  // probably outgrow their maximum.
  DEVICE void distrust_few_keys() { this->may_lag &= !wave_any(this->sum[0] == 0.f || this->sum[1] == 0.f); }

  // Fills `p` from `s`, and calls midway() after kEarly scores of each line. Then `is_in_doubt` must follow.
  template <int kEarly, class Midway>
  DEVICE void attempt(Scores<Layout>& p, const Scores<Layout>& s, float unit, Midway midway) {
#pragma unroll
    for (int l = 0; l < kLines; ++l) tried_sum[l] = this->sum[l], tried_peak[l] = 0;
    try_scores<0, kEarly>(p, s, unit);
    if (kEarly > 0) pin_first<kEarly>(p);
    midway();
    try_scores<kEarly, Layout::kPerLine>(p, s, unit);
  }

  // Whether the attempt may have failed. If not, `accept` it. Like `fails`, it is the same across the warp.
  DEVICE bool is_in_doubt(bool may_fall) const { return wave_any(must_rise() || may_fall); }

  // For an attempt that is in doubt. If it fails, the scores need `retry` and `exponentiate`.
  DEVICE bool fails(bool may_fall) {
    if (!Features::kFp8) return true;
#pragma unroll
    for (int l = 0; l < kLines; ++l) is_faint[l] = Layout::sum_across(tried_sum[l] - this->sum[l]) < kGain && may_fall;
    return wave_any(must_rise() || is_faint[0] || is_faint[1]);
  }

  DEVICE void accept() {
#pragma unroll
    for (int l = 0; l < kLines; ++l)
      this->sum[l] = tried_sum[l], peak[l] = fmaxf(peak[l], bit_cast<float>(tried_peak[l]));
  }

  // Moves the reference for a tile that failed.
  DEVICE void retry(Scores<Layout>& s, float unit) {
    float lift[kLines] = {1.f, 1.f};
    if (Features::kFp8 && wave_any(is_faint[0] || is_faint[1])) {
#pragma unroll
      for (int l = 0; l < kLines; ++l) lift[l] = lower_if_faint(l, unit);
    }
    move_max(s, unit);
#pragma unroll
    for (int l = 0; l < kLines; ++l) this->rescale[l] *= lift[l];
  }

  template <bool kFirst = false> DEVICE void move_max(Scores<Layout>& s, float unit) {
    Base::template move_max<kFirst>(s, unit);
#pragma unroll
    for (int l = 0; l < kLines; ++l) peak[l] = kFirst ? kGain : fmaxf(peak[l] * this->rescale[l], kGain);
  }

  // The row's total, with its true maximum if that is wanted. `weight` takes the outputs so far to the same scale.
  DEVICE RowTotal total(int line, float unit, float& weight) const {
    RowTotal total = Base::total(line, unit);
    weight = kExactMax ? fast_reciprocal(Layout::max_across(peak[line])) : 1.f / kGain;
    if (kExactMax) total.max -= fast_log2(weight * kGain) * kLn2;
    return {total.max, total.sum * weight};
  }

 private:
  // Takes each line's scores from kBegin up to kEnd, a run of one line at a time. A run shares its shift, which is then
  // read from the register file only once. If the lines alternated, and ptxas put both shifts in one bank of registers,
  // conflicts would slow the kernel by 3%.
  template <int kBegin, int kEnd> DEVICE void try_scores(Scores<Layout>& p, const Scores<Layout>& s, float unit) {
#pragma unroll
    for (int run = kBegin; run < kEnd; run += kRun)
#pragma unroll
      for (int l = 0; l < kLines; ++l)
#pragma unroll
        for (int e = run; e < lesser(run + kRun, kEnd); e += kGroup)
          try_group(p, s, unit, l, e, lesser(e + kGroup, kEnd));
  }

  DEVICE void try_group(Scores<Layout>& p, const Scores<Layout>& s, float unit, int line, int begin, int end) {
    // Positive floats order as their bits do, and integers have a three-way maximum.
    auto raise_peak = [&](float x) { tried_peak[line] = greater(tried_peak[line], bit_cast<int>(x)); };
    float group;
#pragma unroll
    for (int e = begin; e < end; ++e) {
      const int i = Layout::index(line, e);
      p[i] = this->probability(s[i], line, unit);
      group = e == begin ? p[i] : group + p[i];
      if (kExactMax) raise_peak(p[i]);
    }
    tried_sum[line] += group;
    if (!kExactMax) raise_peak(group);
  }

  // Keeps the compiler from putting off the work on each line's first kCount scores.
  template <int kCount> DEVICE void pin_first(Scores<Layout>& p) {
#pragma unroll
    for (int l = 0; l < kLines; ++l) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) ptx::pin(p[Layout::index(l, e)]);
      ptx::pin(tried_sum[l]), ptx::pin(tried_peak[l]);
    }
  }

  DEVICE bool must_rise() const {
    return greater(tried_peak[0], tried_peak[1]) > bit_cast<int>(kSlack * kGain) || !this->may_lag;
  }

  // Lowers the reference as far as the sums so far can bear, and returns the factor by which they grow. Keys that are
  // fainter still are too faint to matter.
  DEVICE float lower_if_faint(int line, float unit) {
    constexpr float kMostSumLog2 = 48.f;
    const float to_log2 = unit * kLog2e, room = kMostSumLog2 - fast_log2(Layout::sum_across(this->sum[line]));
    const float lowest = this->max[line] - room * fast_reciprocal(to_log2);
    const float lift_log2 = (this->max[line] - lowest) * to_log2;
    // The last test fails for a row that has seen nothing, and where `lowest` was rounded badly.
    if (!(is_faint[line] && lift_log2 > 0.f && lift_log2 < kMostSumLog2)) return 1.f;
    const float lift = fast_exp2(lift_log2);
    this->max[line] = lowest, this->sum[line] *= lift, peak[line] *= lift;
    return lift;
  }

  bool is_faint[kLines];  // the tile's weights add up to less than one at the reference
  float peak[kLines];     // the largest probability, if kExactMax
  float tried_sum[kLines];
  int tried_peak[kLines];
};
