// A consumer warpgroup of a pass that owns the keys. It keeps dK and dV of 64 keys in registers. For each tile of
// queries it computes, with keys as rows:
//
//   S^T = K Q^T,  dP^T = V dO^T
//   P = exp(S - Stats),  dS = P (dP - delta)
//   dV += P^T dO     if Cfg::kValueGradient
//   dK += dS^T Q     if Cfg::kKeyGradient
//   dQ += dS K       if Cfg::kFusedDq. It sums over both warpgroups' keys, so dS goes through shared memory.
#pragma once

#include "hopper/backward.h"
#include "hopper/backward_ds.h"

class KeyConsumer {
 public:
  DEVICE KeyConsumer(const BackwardParams& params, int index)
      : p(params),
        a(params.attention),
        warpgroup(index),
        turns(index),
        function(a),
        rounding(p, function.attn_scale),
        dq_sender(p, index, function.attn_scale),
        dk_writer(p, function.attn_scale),
        dv_writer(p, function.attn_scale) {
    if (Shifts::kAreAddends) function.make_invertible();
  }

  DEVICE void run() {
    WorkMailbox mailbox;
    for (work = mailbox.receive(a); work.exists(); work = mailbox.receive(a)) {
      clear(dk), clear(dv);
      has_keys = false;
      bool last = false;
      work.for_each_step(p, [&](const Step& at) { step(at, last = work.is_last(p, at)); });
      if (Features::kSparse && Cfg::kManyHeads && has_keys && !last) release_v(), k_ring.release();
      if (Cfg::kValueGradient) store<Cfg::Dv>(dv, p.dv, p.dv_parts, a.v_group, dv_writer);
      if (Cfg::kKeyGradient) store<Cfg::Dk>(dk, p.dk, p.dk_parts, a.k_group, dk_writer);
    }
    turns.finish();
    rounding.finish(p, function.attn_scale);
    if (Cfg::kOrdered) dq_sender.writer.finish();
    if (Cfg::kKeyGradient) dk_writer.finish();
    if (Cfg::kValueGradient) dv_writer.finish();
  }

 private:
  // The last step releases K and V as soon as it has read them, so that the next item's can load meanwhile.
  DEVICE void step(const Step& at, bool last) {
    if (!has_keys) take_keys();
    StepScores scores(a, function, work, warpgroup);

    q_ring.wait_full();
    Shifts shifts(q_ring);
    Deltas deltas(do_ring);
    shifts.start_reading();
    if (Shifts::kAreAddends || Deltas::kAreAddends) pin(halves.words);
    const Tile<kQueries> q{q_ring.address()}, d_o{do_ring.address()};
    // Where a tile is narrow enough to leave warps idle in widening it, they differ between Q and dO.
    if (Features::kFp8)
      do_ring.wait_full(), q_factor.prepare(q.address, warp), do_factor.prepare(d_o.address, warp ^ 4);
    turns.take();
    k.times_transposed(scores.s, q, [&] { shifts.add_to(scores.s, halves); });
    if (!Features::kFp8) do_ring.wait_full();
    if (kNeedsDs) v.times_transposed(scores.ds, d_o, [&] { deltas.add_to(scores.ds, halves); });
    if (!has_keys) k_factor.prepare(k_ring.address(), warp);
    turns.pass();

    scores.locate(at, dropout, !has_keys || Cfg::kManyHeads);
    has_keys = true;
    const bool huge = shifts.has_huge_rows();
    await_products<kNeedsDs>(scores.s);
    if (last && !Cfg::kFusedDq) k_ring.release();
    scores.score_and_mask(bias_ring, huge);
    shifts.finish_reading();
    scores.find_probabilities(dropout, [&](int, int e) { return shifts[e]; });

    ScoreOperand probabilities, ds;
    StoredScores stored_ds;
    if (kNeedsDs) {
      pin(scores.s), do_ring.hold_order();
      await_products<0>(scores.ds);
      deltas.read();
      if (!Cfg::kValueGradient) do_ring.release();
      scores.find_gradients(rounding.dp_scale, [&](int, int e) { return deltas[e]; });
      rounding.gradients(ds, stored_ds, scores.ds);
    }
    if (Cfg::kValueGradient) rounding.probabilities(probabilities, scores.kept);
    if (Cfg::kFusedDq) shared_ds.write(stored_ds, warp);
    if (!kNeedsDs && !Features::kFp8) q_ring.release();
    if (last) release_v();

    DqPiece::Registers dq;
    turns.take();
    if (Features::kFp8) ptx::fence_async_shared();
    if constexpr (Cfg::kValueGradient) accumulate_product<Factor>(dv, probabilities, do_factor.of(d_o));
    if constexpr (Cfg::kKeyGradient) accumulate_product<Factor>(dk, ds, q_factor.of(q));
    if constexpr (Cfg::kFusedDq) shared_ds.start_dq(dq, dq_sender.piece, k_factor.of(Tile<kKeys>{k_ring.address()}));
    turns.pass();

    // In FP8 those products read the widened tiles, so the loaded ones are free already.
    if (Features::kFp8) q_ring.release();
    if (Features::kFp8 && Cfg::kValueGradient) do_ring.release();
    await_products<Cfg::kFusedDq>();
    if (Cfg::kValueGradient) pin(dv), pin(probabilities);
    if (Cfg::kKeyGradient) pin(dk), pin(ds);
    if (!Features::kFp8 && Cfg::kValueGradient) do_ring.release();
    if (!Features::kFp8 && Cfg::kKeyGradient) q_ring.release();
    if (Cfg::kFusedDq) {
      const DqTurn turn = dq_sender.prepare(p, work, at);
      await_products<0>(dq);
      if (last) k_ring.release();
      dq_sender.send(p, work, at, turn, dq);
    }
  }

  DEVICE void take_keys() {
    int row = warpgroup * kWarpgroupRows;
    if (kNeedsDs) v_ring.wait_full(), v.load(Tile<kKeys>{v_ring.address()}.from_row(row));
    k_ring.wait_full(), k.load(Tile<kKeys>{k_ring.address()}.from_row(row));
  }

  DEVICE void release_v() {
    if (kNeedsDs) v_ring.release();
  }

  // Where several items add to one tile of dK or dV, each leaves an fp32 part for passes/sum_parts.h.
  template <class T, int N, class Writer>
  DEVICE void store(const float (&gradient)[N], const TensorArg& out, char* parts, int group, const Writer& writer) {
    const int batch = work.sequence.batch, head = Cfg::kManyHeads ? work.head / group : work.head;
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      const int key = work.token + warpgroup * kWarpgroupRows + Layout::row(l);
      const bool live = key < work.sequence.len_kv;
      if (Cfg::kParts && parts) {
        i64 part = (i64(batch) * a.heads + work.head) / p.heads_per_item * p.token_parts + work.part;
        float* row = reinterpret_cast<float*>(parts) + (part * a.seq_kv + key) * 2 * N;
        store_line(live ? row : nullptr, gradient, l, writer.scale());
      } else {
        writer.store(live ? row_of<T>(out, batch, head, key) : nullptr, gradient, l);
      }
    }
  }

  const BackwardParams& p;
  const AttentionArgs& a;
  int warpgroup, warp = warp_index() - 4;  // among the consumers
  Turns<kWarpgroups, Cfg::kPingpong> turns;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  DoRing do_ring;
  BiasRing bias_ring;
  SharedDs shared_ds;
  QFactor q_factor;
  DoFactor do_factor;
  KFactor k_factor;
  ScoreFunction function;
  ScoreRounding rounding;
  DqSender dq_sender;
  GradientWriter<kDk> dk_writer;
  GradientWriter<kDv> dv_writer;

  Work work;
  bool has_keys;  // whether the item's K and V have arrived; they are not loaded for an item with no steps
  LeftOperand<Element, kKeys, steps_of(Features::kDimQk), Cfg::kHeldForScores> k;
  LeftOperand<Element, kKeys, steps_of(Features::kDimV), Cfg::kHeldForDp, OutputGradient> v;
  Dropout<Layout> dropout;
  Halves halves;
  float dk[Features::kDimQk / 2], dv[Features::kDimV / 2];
};

DEVICE void run(const BackwardParams& p) { run_pass<KeyConsumer>(p); }
