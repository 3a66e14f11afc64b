// The arithmetic between a backward step's products, on one consumer warpgroup's share of a tile of scores.
#pragma once

#include "hopper/backward_factors.h"
#include "hopper/backward_output.h"

// A warpgroup's 64 resident tokens are the lines, so in a pass that owns the keys the scores are transposed.
using Layout = AccumulatorLayout<kStream, Cfg::kOwnsKeys>;

template <int N> DEVICE void clear(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = 0.f;
}

// Its methods are called once each for a step, in the order in which they stand.
class StepScores {
 public:
  Scores<Layout> s;     // Q K^T, then P
  Scores<Layout> ds;    // dO V^T, which is dP, then dS
  Scores<Layout> kept;  // P after dropout, as it multiplied V

  DEVICE StepScores(const AttentionArgs& args, const ScoreFunction& score_function, const Work& item, int warpgroup)
      : a(args), function(score_function), work(item), own_rows(warpgroup) {}

  // Needs no scores, so it runs while the products do. `dropout` is kept from step to step of one head.
  DEVICE void locate(const Step& at, Dropout<Layout>& dropout, bool new_head) {
    step = at;
    place = {work.sequence.batch,
             {at.head, at.head},
             {first_own() + Layout::row(0), first_own() + Layout::row(1)},
             at.tile.token + Layout::first_column()};
    if (new_head) dropout = Dropout<Layout>(a, place);
  }

  DEVICE void score_and_mask(BiasRing& bias_ring, bool has_huge_rows) {
    copy(products, s);
    BackwardBias::Pairs<Layout> bias;
    BackwardBias::read<Layout>(bias, bias_ring, own_rows);
    BackwardBias::apply(function, s, work.sequence, place, bias);
    BackwardBias::release(bias_ring);
    const Strip own{work.sequence, step.head, {first_own(), first_own() + kWarpgroupRows}};
    step.tile.cut(a, own).apply(s, a, work.sequence, place);
    if (has_huge_rows) [[unlikely]]
      subtract_huge_stats(s, a, work.sequence, place, function.unit());
  }

  // `shift` and `delta` are as in common/backward_rows.h.
  template <class Shift> DEVICE void find_probabilities(const Dropout<Layout>& dropout, Shift shift) {
    to_probabilities<Layout>(s, function.unit(), shift);
    copy(kept, s);
    dropout.apply(a, kept, place);
  }

  template <class Delta> DEVICE void find_gradients(float dp_scale, Delta delta) {
    to_score_gradients<Layout>(ds, s, kept, dp_scale, delta);
    function.backpropagate(ds, products, s, place);
  }

 private:
  DEVICE int first_own() const { return work.token + own_rows * kWarpgroupRows; }

  static DEVICE void copy(Scores<Layout>& to, const Scores<Layout>& from) {
    for_each_score<Layout>([&](int, int, int i) { to[i] = from[i]; });
  }

  const AttentionArgs& a;
  const ScoreFunction& function;
  const Work& work;
  const int own_rows;  // which 64 rows of the resident tile
  Step step;
  Place<Layout> place;
  Scores<Layout> products;  // Q K^T again, for the derivative of a score_mod
};
