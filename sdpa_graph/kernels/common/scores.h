// From a product q.k to a score (scale, score_mod, bias, ALiBi, key masks), and a score's gradient back.
#pragma once

#include "common/descales.h"
#include "common/key_masks.h"
#include "common/mask.h"

class ScoreFunction {
 public:
  // Whether `apply` leaves the scale for the exponential to fold in. That loses a few bits, which fp32 cannot spare.
  static constexpr bool kFolded = Features::kPlainScores && !kSame<Features::Element, float>;

  DEVICE explicit ScoreFunction(const AttentionArgs& args) : a(args), captured(args.captured) {
    attn_scale = Features::kPositiveScale ? a.constant_scale : as_float(a.scale);
    scale = attn_scale * score_descale(a, 0, 0);
  }

  // Takes the descales of this sequence and query head, and so of all the heads that share its K.
  DEVICE void for_head(int batch, int head) {
    if (Features::kHeadDescales) scale = attn_scale * score_descale(a, batch, head);
  }

  // For an engine whose products lack this factor. Call it after `for_head`.
  DEVICE void multiply_products_by(float factor) { scale *= factor; }

  // For an engine that divides by the products' scale, which this returns. FP8 products are under 2^40, so a scale
  // that is raised to 2^-64 still leaves scores that fp32's exponential cannot tell from 0.
  DEVICE float make_invertible() {
    constexpr float kLeast = 0x1p-64f;
    return scale = Features::kFp8 && fabsf(scale) < kLeast ? kLeast : scale;
  }

  // What dQ and dK are multiplied by at the end, in place of each score's gradient.
  float attn_scale;

  // The natural-log units in one unit of what `apply` gives. Always positive.
  DEVICE float unit() const { return leaves_products_alone() ? scale : 1.f; }

  DEVICE bool leaves_products_alone() const { return kFolded && folds(); }

  // Turns products into scores. `bias(line, e, index)` gives the bias, for engines that stage it themselves.
  template <class Layout, class Bias>
  DEVICE void apply(Scores<Layout>& s, const Sequence& sequence, const Place<Layout>& place, Bias bias) const {
    if (leaves_products_alone()) return;
    float slopes[Layout::kLines];
#pragma unroll
    for (int l = 0; l < Layout::kLines; ++l)
      slopes[l] = Features::kAlibi ? alibi_slope(place.batch, place.head[l]) : 0.f;
    float shift = Band::diagonal_shift(a, sequence);
    for_each_score<Layout>([&](int l, int e, int i) {
      float x = Features::kScoreMod ? score_mod(captured.at(place.at(l, e)), s[i], 0.f, scale) : s[i] * scale;
      if (Features::kBias) x += bias(l, e, i);
      if (Features::kAlibi) {
        // Only the last term varies along a line, so the conversion to float is done once for it.
        Point origin = place.at(l, 0);
        float along = Layout::offset(e) - Layout::offset(0);
        x -= slopes[l] * fabsf(float(origin.query - origin.key) + shift + (Layout::kKeyLines ? along : -along));
      }
      s[i] = apply_key_masks(a, x, place, l, e);
    });
  }

  template <class Layout>
  DEVICE void apply(Scores<Layout>& s, const Sequence& sequence, const Place<Layout>& place) const {
    apply(s, sequence, place,
          [&](int l, int e, int) { return to_float(score_element<Features::BiasElement>(a, a.bias, place.at(l, e))); });
  }

  // Takes the gradients of the final scores, which are also the bias's, back through score_mod.
  template <class Layout>
  DEVICE void backpropagate(Scores<Layout>& ds, const Scores<Layout>& products, const Scores<Layout>& p,
                            const Place<Layout>& place) const {
    if (!Features::kScoreMod) return;
    for_each_score<Layout>([&](int l, int e, int i) {
      float gradient = score_mod_gradient(captured.at(place.at(l, e)), products[i], ds[i], scale);
      ds[i] = p[i] == 0.f ? 0.f : gradient;  // the derivative at a hidden score may be NaN
    });
  }

 private:
  // A negative factor would pick the wrong maximum, and zero would give -inf * 0.
  DEVICE bool folds() const { return Features::kPositiveScale || scale > 1e-30f; }

  DEVICE float alibi_slope(int batch, int head) const {
    if (Features::kAlibiSlopes) return dense_element<float>(a.alibi_slopes, batch, head);
    int n = 1;
    while (2 * n <= a.heads) n *= 2;
    return fast_exp2((head < n ? -8.f * (head + 1) : -4.f * (2 * (head - n) + 1)) / n);
  }

  const AttentionArgs& a;
  const Captured captured;
  float scale;
};

DEVICE float sink_of(const AttentionArgs& a, int head) {
  return to_float(dense_element<Features::SinkElement>(a.sink, 0, head));
}

// Kernels work with a row's natural log-sum-exp. These convert it to and from the base of the tensor Stats.
DEVICE float stored_stats(float natural) { return Features::kStatsUseLog2 ? natural * kLog2e : natural; }
DEVICE float natural_stats(float stored) { return Features::kStatsUseLog2 ? stored * kLn2 : stored; }
