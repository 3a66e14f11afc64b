// A consumer warpgroup of the pass that owns the queries. It keeps dQ of 64 queries in registers. For each tile of keys
// it computes:
//
//   S = Q K^T,  dP = dO V^T
//   P = exp(S - Stats),  dS = P (dP - delta)
//   dQ += dS K
#pragma once

#include "hopper/backward.h"

class QueryConsumer {
 public:
  DEVICE QueryConsumer(const BackwardParams& params, int index)
      : p(params), a(params.attention), warpgroup(index), turns(index), function(a), rounding(p, function.attn_scale) {}

  DEVICE void run() {
    WorkMailbox mailbox;
    const GradientWriter<kDq> writer(p, function.attn_scale);
    for (work = mailbox.receive(a); work.exists(); work = mailbox.receive(a)) {
      clear(dq);
      has_queries = false;
      work.for_each_step(p, [&](const Step& at) { step(at); });
#pragma unroll
      for (int l = 0; l < 2; ++l) {
        auto* row = row_of<Cfg::Dq>(p.dq, work.sequence.batch, work.head, own_query(l));
        writer.store(own_query(l) < work.sequence.len_q ? row : nullptr, dq, l);
      }
    }
    turns.finish();
    writer.finish();
  }

 private:
  // The last step releases Q and dO as soon as it has read them, so that the next item's can load meanwhile.
  DEVICE void step(const Step& at) {
    if (!has_queries) take_queries();
    const bool last = work.is_last(p, at);
    StepScores scores(a, function, work, warpgroup);

    k_ring.wait_full();
    const Tile<kKeys> k{k_ring.address()}, v{v_ring.address()};
    turns.take();
    q.times_transposed(scores.s, k);
    v_ring.wait_full();
    d_o.times_transposed(scores.ds, v);
    k_factor.prepare(k.address, warp);
    turns.pass();

    scores.locate(at, dropout, !has_queries);
    has_queries = true;
    const bool huge = wave_any(marks_huge_row(shifts[0]) || marks_huge_row(shifts[1]));
    await_products<1>(scores.s);
    if (last) q_ring.release();
    scores.score_and_mask(bias_ring, huge);
    scores.find_probabilities(dropout, [&](int l, int) { return shifts[l]; });

    pin(scores.s), v_ring.hold_order();
    await_products<0>(scores.ds);
    v_ring.release();
    scores.find_gradients(rounding.dp_scale, [&](int l, int) { return deltas[l]; });
    ScoreOperand ds;
    StoredScores stored_ds;
    rounding.gradients(ds, stored_ds, scores.ds);
    if (last) do_ring.release();

    turns.take();
    if (Features::kFp8) ptx::fence_async_shared();
    accumulate_product<Factor>(dq, ds, k_factor.of(k));
    turns.pass();
    await_products<0>(dq, ds);
    k_ring.release();
  }

  DEVICE void take_queries() {
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      const int batch = work.sequence.batch, query = own_query(l);
      const bool live = query < work.sequence.len_q;
      shifts[l] = live ? exponent_shift(*row_of<float>(a.stats, batch, work.head, query)) : infinity();
      deltas[l] = live ? *delta_of(a, p.deltas, batch, work.head, query) : 0.f;
    }
    int row = warpgroup * kWarpgroupRows;
    do_ring.wait_full(), d_o.load(Tile<kQueries>{do_ring.address()}.from_row(row));
    q_ring.wait_full(), q.load(Tile<kQueries>{q_ring.address()}.from_row(row));
  }

  DEVICE int own_query(int line) const { return work.token + warpgroup * kWarpgroupRows + Layout::row(line); }

  const BackwardParams& p;
  const AttentionArgs& a;
  int warpgroup, warp = warp_index() - 4;  // among the consumers
  Turns<kWarpgroups, Cfg::kPingpong> turns;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  DoRing do_ring;
  BiasRing bias_ring;
  KFactor k_factor;
  ScoreFunction function;
  ScoreRounding rounding;

  Work work;
  bool has_queries;  // whether the item's Q and dO have arrived; they are not loaded for an item with no steps
  LeftOperand<Element, kQueries, steps_of(Features::kDimQk), Cfg::kHeldForScores> q;
  LeftOperand<OutputGradient, kQueries, steps_of(Features::kDimV), Cfg::kHeldForDp, Element> d_o;
  Dropout<Layout> dropout;
  float shifts[2], deltas[2];
  float dq[Features::kDimQk / 2];
};

DEVICE void run(const BackwardParams& p) { run_pass<QueryConsumer>(p); }
