// O = softmax(scores(Q K^T)) V, for prefill and for decoding.
//
// A block stays on its multiprocessor and takes items in turn: 64 rows of Q for each consumer warpgroup, against a run
// of key tiles. O and the softmax's state stay in registers. A step starts Q K^T for one tile together with P V for
// the tile before, and does the softmax while they run. The steps do not stop between items: an item's first Q K^T goes
// with the last P V of the one before, whose output is then stored in place of a rescaling.
#pragma once

#include "hopper/forward_producer.h"
#include "hopper/softmax.h"
#include "hopper/store.h"

class Consumer {
  using Layout = AccumulatorLayout<Cfg::kKeys, false, Cfg::kPack == 1>;
  using Output = Cfg::Output;
  static constexpr int kStepsQK = steps_of(Features::kDimQk);
  static constexpr bool kHoldsQ = Cfg::kHeld == kStepsQK;
  // Lifts an fp8 P away from underflow, as far as the softmax's slack and e4m3's 448 allow.
  static constexpr int kGainLog2 = Features::kFp8 ? 6 : 0;

 public:
  DEVICE Consumer(const ForwardParams& params, int index)
      : p(params), a(params.attention), warpgroup(index), turns(index), exp_turns(index), q_ring(index), function(a) {}

  DEVICE void run() {
    next = mailbox.receive(a);
    if (next.exists()) {
      step<true, false>();
      while (true) {
        while (work.advance(a)) step<false, true>();
        if (!next.exists()) break;
        step<true, true>();
      }
      turns.take();
      start_pv();
      turns.pass();
      Rows rows = close_rows();
      finish_pv();
      store(rows);
    }
    turns.finish(), exp_turns.finish();
    if (Features::kFp8 && !Cfg::kSplit) {
      wait_for_previous_kernel();
      raise_amax(p.rows.amax_s, amax_s), raise_amax(p.rows.amax_o, amax_o);
    }
  }

 private:
  // Where each of a thread's two rows of O goes, null if nowhere, and its last factor.
  struct Rows {
    char* address[2];
    float scale[2];
  };

  // kOpens: the tile is the first of the next item. kFollows: a P is waiting for its V.
  template <bool kOpens, bool kFollows> DEVICE void step() {
    constexpr bool kCloses = kOpens && kFollows, kDrains = kCloses && Cfg::kDrains;
    Scores<Layout> s;
    Rows finished;
    if (kDrains) start_pv(), finished = close_rows();
    if (kOpens) open_q();
    k_ring.wait_full();
    turns.take();
    q.times_transposed(s, Tile<Cfg::kKeys>{k_ring.address()});
    if (kFollows && !kDrains) start_pv();
    turns.pass();

    // Whatever needs no scores is done while the products run.
    if (kDrains) await_products<1>(o, probabilities), v_ring.release(), store(finished);
    else if (kCloses) finished = close_rows();
    if (kOpens) work = next;
    if (work.tiles == 1) next = mailbox.receive(a);
    Place<Layout> place = place_of(work);
    if (kOpens) softmax.reset(), dropout = Dropout<Layout>(a, place);
    await_products<kFollows && !kDrains>(s);
    k_ring.release();
    if (!kHoldsQ && work.tiles == 1) q_ring.release();

    if (Features::kScoreMod) exp_turns.take();
    ForwardBias::apply(function, s, work.sequence, place, bias_ring, warpgroup);
    Band band(a, work.sequence);
    int query = first_query(work);
    if (band.cuts({query, query + kQueries}, {work.key, work.key + Cfg::kKeys})) band.apply(s, place);

    o_is_live = !kOpens;
    if (kOpens) {
      softmax.template move_max<true>(s, function.unit());
      if (kCloses && !kDrains) finish_pv(), store(finished);
      if (!Features::kScoreMod) exp_turns.take(), pin(s);
      softmax.template exponentiate<true>(s, function.unit());
      keep(s, place);
      if (Cfg::kExpTurns) ptx::split_block();
      exp_turns.pass();
      return;
    }
    Scores<Layout> p;
    if (Cfg::kEarly == 0) finish_pv();
    if (!Features::kScoreMod) exp_turns.take(), pin(s);
    softmax.template attempt<Cfg::kEarly>(p, s, function.unit(), [&] {
      if (Cfg::kEarly) v_ring.hold_order(), finish_pv();
    }, [&] { if (Cfg::kExpTurns > 1) ptx::split_block(), exp_turns.pass(); });
    keep(p, place);
    if (softmax.accept()) {
      if (Cfg::kExpTurns == 1) exp_turns.pass();
      return;
    }
    if (Cfg::kExpTurns == 1) exp_turns.pass();
    softmax.move_max(s, function.unit());
#pragma unroll
    for (int i = 0; i < Features::kDimV / 2; ++i) o[i] *= softmax.rescale[i / 2 % 2];
    softmax.exponentiate(s, function.unit());
    keep(s, place);
  }

  // Leaves P for the next step's product with V.
  DEVICE void keep(Scores<Layout>& p, const Place<Layout>& place) {
    dropout.apply(a, p, place);
    narrow<Element>(probabilities, p);
    pin(probabilities);
  }

  DEVICE void open_q() {
    q_ring.wait_full();
    q.load({q_ring.address()});
    if (kHoldsQ) pin(q.held), q_ring.release();
  }

  DEVICE void start_pv() {
    v_ring.wait_full();
    accumulate_product<Element>(o, probabilities, Tile<Features::kFp8 ? Features::kDimV : Cfg::kKeys>{v_ring.address()}, o_is_live);
  }

  DEVICE void finish_pv() {
    await_products<0>(o, probabilities);
    v_ring.release();
  }

  DEVICE int first_query(const Work& w) const { return w.query + warpgroup * kQueries; }

  DEVICE Place<Layout> place_of(const Work& w) const {
    Place<Layout> place{w.sequence.batch};
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      int row = Layout::row(l);
      place.head[l] = w.head + row % Cfg::kPack;
      // A pack that does not divide 64 leaves rows over, which count as padding.
      place.line[l] = kWarpgroupRows % Cfg::kPack && row >= kQueries * Cfg::kPack ? a.seq_q : first_query(w) + row / Cfg::kPack;
    }
    place.first = w.key + Layout::first_column();
    return place;
  }

  // Everything about the end of `work` that need not wait for its last product.
  DEVICE Rows close_rows() {
    Place<Layout> place = place_of(work);
    Rows rows;
    Output* first = Cfg::kSplit ? nullptr : row_of<Output>(p.o, place.batch, work.head, 0);
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      bool live = place.line[l] < work.sequence.len_q, writes = live && lane_index() % 4 == 0;
      float weight;
      RowTotal total = softmax.total(l, function.unit(), weight);
      if (Cfg::kSplit) {
        PartialRow partial(a, p.splits, place.batch, place.head[l], place.line[l], work.split);
        if (writes) *partial.total = total;
        rows.address[l] = live ? reinterpret_cast<char*>(partial.output) : nullptr;
        rows.scale[l] = weight;
      } else {
        float normaliser = finish_row(a, p.rows, work.sequence, place.head[l], place.line[l], total, writes);
        amax_s = fmaxf(amax_s, normaliser);
        Output* row = first + (place.head[l] - work.head) * p.o.stride[1] + place.line[l] * p.o.stride[2];
        rows.address[l] = live ? reinterpret_cast<char*>(row) : nullptr;
        rows.scale[l] = normaliser * weight * output_scale.value;
      }
    }
    return rows;
  }

  DEVICE void store(const Rows& rows) {
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      if (Cfg::kSplit) store_line(reinterpret_cast<float*>(rows.address[l]), o, l, rows.scale[l]);
      else store_line(reinterpret_cast<Output*>(rows.address[l]), o, l, rows.scale[l] * output_scale.storage);
      if (Features::kFp8) {
        float top = 0.f;
#pragma unroll
        for (int e = 0; e < Features::kDimV / 4; ++e) top = fmaxf(top, fabsf(o[Layout::index(l, e)]));
        amax_o = fmaxf(amax_o, top * fabsf(rows.scale[l]));
      }
    }
  }

  const ForwardParams& p;
  const AttentionArgs& a;
  int warpgroup;
  Turns<Cfg::kWarpgroups, Cfg::kPingpong> turns;
  Turns<Cfg::kWarpgroups, (Cfg::kExpTurns > 0), true> exp_turns;
  WorkMailbox mailbox;
  QRing q_ring;
  KRing k_ring;
  Choose<Features::kFp8, TransposedVRing, VRing> v_ring;
  BiasRing bias_ring;
  ScoreFunction function;
  OutputScale output_scale{a, p.rows};

  Work work, next;
  LeftOperand<Element, kWarpgroupRows, kStepsQK, Cfg::kHeld> q;
  SpeculativeSoftmax<Layout, kGainLog2> softmax;
  Dropout<Layout> dropout;
  u32 probabilities[Cfg::kKeys * sizeof(Element) / 8];
  float o[Features::kDimV / 2];
  bool o_is_live;  // an item's first P V overwrites `o`
  float amax_s = 0.f, amax_o = 0.f;
};

DEVICE void run(const ForwardParams& p) {
  if (thread_index() == 0) {
    ptx::prefetch_map(p.k.map), ptx::prefetch_map(p.q.map), ptx::prefetch_map(p.v.map);
    WorkMailbox().init(1, kConsumerWarps + kListeningWarps);
    for (int w = 0; w < Cfg::kWarpgroups; ++w) QRing(w).init(1, 4);
    KRing().init(1, kConsumerWarps);
    VRing().init(1, Features::kFp8 ? kTransposingWarps : kConsumerWarps);
    TransposedVRing().init(kTransposingWarps, kConsumerWarps);
    BiasRing().init(1, kConsumerWarps);
  }
  publish_barriers<Cfg::kCluster>();
  if (Cfg::kSplit && !Features::kFp8) allow_next_kernel();

  // No block may leave while its neighbour can still signal its barriers.
  auto leave = [] {
    if (Cfg::kCluster > 1) ptx::cluster_sync();
  };
  specialise([&](int warp) { produce(p, warp), leave(); }, [&](int warpgroup) { Consumer(p, warpgroup).run(), leave(); });
}
