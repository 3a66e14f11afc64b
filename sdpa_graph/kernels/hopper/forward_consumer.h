// The forward pass's main loop, which each consumer warpgroup runs on its 64 rows of Q.
//
// O and the softmax's state stay in registers. The loop is a software pipeline: a step starts Q K^T for one tile
// together with P V for the tile before, and turns the scores into the next P while that product runs. The pipeline
// does not stop between items. An item's first Q K^T goes with the last P V of the item before, whose O is then stored.
#pragma once

#include "hopper/forward_flush.h"
#include "hopper/forward_output.h"
#include "hopper/forward_queries.h"
#include "hopper/softmax.h"

template <class Params> class Consumer {
  using Layout = ScoreLayout;
  // As at the far edge of a window, or where every query sees the first few keys.
  static constexpr bool kFirstTileMayBeThin = (Features::kSparse || Features::kLeftBound) && !Features::kFp8;

 public:
  DEVICE Consumer(const Params& p, int warpgroup)
      : a(p.attention),
        slot(warpgroup),
        turns(warpgroup),
        q(warpgroup),
        function(a),
        output(a, p.outputs),
        flushed(p.outputs.carry) {}

  DEVICE void run() {
    next = mailbox.receive(a);
    while (next.exists()) {
      if (!next.needs(slot)) {
        sit_out();
        continue;
      }
      first_step<false>();
      while (true) {
        while (true) {
          int plain = plain_tiles_ahead();
          while (plain > 0) step<true>(plain);
          if (!next_tile()) break;
          step<false>(plain);
        }
        if (!can_go_on()) break;
        first_step<true>();
      }
      drain();
      if (!Cfg::kSkips && !Cfg::kPlanned) break;  // only the end of the work stops the pipeline
    }
    turns.finish();
    output.finish();
  }

 private:
  // Takes a tile that is not the first of its item or segment. With kPlain it moves on to the next `plain` tiles, which
  // are neither masked nor the last, and counts off one, or with Cfg::kTightLoop as many as need nothing rare.
  template <bool kPlain> DEVICE void step(int& plain) {
    // Most of a list's tiles that are not plain are cut. Masking those outlasts P V, so an early start would only cost.
    constexpr int kEarly = Features::kSparse && Cfg::kPlainLoop && !kPlain ? 0 : Cfg::kEarly;
    Scores<Layout> s;
    bool flushes, is_in_doubt;
    // What is rare lies after this loop, where ptxas need not jump over it. If the body were a function, ptxas 13.0
    // would run out of registers under Cfg::kEarly.
    while (true) {
      if (kPlain) work.advance(a), --plain;
      start_products<true>(s);
      const Place<Layout> place = place_of_tile();
      finish_scores<true, kPlain>(s, place);
      o_is_live = true;

      if (!kPlain && is_hidden_from_slot()) return keep_no_weights();
      if (Cfg::kInvariant) {  // whether a tile is accepted depends on the warp's other rows
        softmax.move_max(s, function.unit());
        softmax.exponentiate(s, function.unit());
        finish_pv();
        rescale_output();
        return keep_weights(s, place);
      }
      flushes = flushed.count_tile();
      if (!kPlain && kFirstTileMayBeThin && !softmax.is_trusted()) {
        finish_pv(), is_in_doubt = true;
        break;
      }
      Scores<Layout> weights;
      softmax.template attempt<kEarly>(weights, s, function.unit(), [&] {
        if (kEarly) v_ring.hold_order();
        finish_pv();
      });
      keep_weights(weights, place);
      is_in_doubt = softmax.is_in_doubt(flushes);
      if (!(kPlain && Cfg::kTightLoop) || (plain == 0) | is_in_doubt) break;
      softmax.accept();
    }
    if (is_in_doubt && softmax.fails(flushes)) {
      softmax.retry(s, function.unit());
      rescale_output();
      softmax.exponentiate(s, function.unit());
      keep_weights(s, place_of_tile());  // afresh, or dropout's choices would hold registers for this path
    } else {
      softmax.accept();
    }
    if (flushes) o_is_live = flushed.flush(o);
  }

  // The first tile of an item or segment. With kFollows, the one before is still waiting for its last P V.
  template <bool kFollows> DEVICE void first_step() {
    const bool new_item = !kFollows || !kSegmented || work.keys.done();
    Scores<Layout> s;
    if (new_item) q.open();
    start_products<kFollows>(s);

    // Whatever needs no scores is done while the products run.
    Ending previous;
    if (kFollows) previous = output.prepare(work, place_of_tile(), softmax, function.unit(), new_item);
    if (new_item) work = next, slot = next_slot(slot);
    const Place<Layout> place = place_of_tile();
    function.for_head(work.sequence.batch, work.head);
    softmax.reset();
    dropout = Dropout<Layout>(a, place);
    segment.start(work.keys.token);
    finish_scores<kFollows>(s, place);
    o_is_live = false;

    softmax.template move_max<true>(s, function.unit());
    if (kFollows) finish_pv(), store(previous);
    softmax.template exponentiate<true>(s, function.unit());
    if (kFirstTileMayBeThin) softmax.distrust_few_keys();
    keep_weights(s, place);
  }

  // How many of the next tiles are neither masked nor the last. They get a loop of their own, since at small head dims
  // the tests for those two cases are a good part of a step's instructions.
  DEVICE int plain_tiles_ahead() const {
    if (!Cfg::kPlainLoop || !function.leaves_products_alone()) return 0;
    // Rows that are all padding keep to the first slot's loop. Warpgroups that take turns from two loops run slowly.
    const bool is_padding = !Cfg::kSkips && work.strip(slot).tokens.begin >= work.sequence.len_q;
    if (Features::kSparse && work.keys.left <= 4) return 0;  // so short a run would not repay the search in a list
    const int tiles = work.keys.whole_tiles_ahead(a, work.strip(is_padding ? 0 : slot));
    return Features::kSparse ? uniform(tiles) : tiles;
  }

  // Moves to the next tile, and says whether `step` takes it.
  DEVICE bool next_tile() { return work.advance(a) && !sees_no_more() && segment.advance(); }

  // Whether the rest of the item's tiles lie past the diagonal of this warpgroup's rows.
  DEVICE bool sees_no_more() const {
    return Cfg::kSkips && work.keys.token >= Band(a, work.sequence).keys(work.strip(slot).tokens).end;
  }

  // Whether a sparse mask lists the tile only for other warpgroups.
  DEVICE bool is_hidden_from_slot() const {
    return kItemQueries > kMaskBlock && work.keys.cut(a, work.strip(slot)).state == kHidden;
  }

  // Whether another `first_step` follows at once, for the next segment or the next item.
  DEVICE bool can_go_on() const {
    if (work.keys.done()) return next.exists() && next.needs(next_slot(slot));
    return kSegmented && !sees_no_more();
  }

  // Ends an item with no step to follow.
  DEVICE void drain() {
    const bool leaves_early = Cfg::kSkips && !work.keys.done();
    if (leaves_early) turns.take();
    start_pv();
    if (leaves_early) turns.pass(), k_ring.skip(), q.close();
    const Ending ending = output.prepare(work, place_of_tile(), softmax, function.unit(), true);
    finish_pv();
    store(ending);
    if (leaves_early) let_tiles_pass();
  }

  DEVICE void sit_out() {
    work = next;
    turns.take(), turns.pass(), k_ring.skip();
    let_tiles_pass();
  }

  // Keeps up with the rings and the turns while other warpgroups finish the item. The current tile's K has gone by.
  DEVICE void let_tiles_pass() {
    while (true) {
      v_ring.skip(), bias_ring.skip();
      if (!work.advance(a)) break;
      turns.take(), turns.pass(), k_ring.skip();
    }
    next = mailbox.receive(a);
  }

  // Starts S = Q K^T, and with kWithPv, O += P V for the tile before.
  template <bool kWithPv> DEVICE void start_products(Scores<Layout>& s) {
    wait_for_operand(k_ring);
    turns.take();
    q.start_scores(s, Tile<Cfg::kKeys>{k_ring.address()});
    if (kWithPv) start_pv();
    turns.pass();
  }

  // Waits for Q K^T, and turns it into masked scores.
  template <bool kWithPv, bool kPlain = false>
  DEVICE void finish_scores(Scores<Layout>& s, const Place<Layout>& place) {
    const bool is_last = !kPlain && work.keys.is_last();
    if (is_last) next = mailbox.receive(a);
    const auto bits = kPlain ? StoredBits<Layout>{} : work.keys.cut(a, work.strip(slot)).read_bits(a, place);
    ForwardBias::Pairs<Layout> bias;
    ForwardBias::read<Layout>(bias, bias_ring, slot), ForwardBias::release(bias_ring);
    await_products<kWithPv>(s);
    k_ring.release();
    if (is_last) q.close();
    q.undo_scaling(s);
    if (!kPlain) ForwardBias::apply(function, s, work.sequence, place, bias);
    if (!kPlain) work.keys.cut(a, work.strip(slot)).apply(s, a, work.sequence, place, &bits);
  }

  // Leaves P for the next step's product with V.
  DEVICE void keep_weights(Scores<Layout>& weights, const Place<Layout>& place) {
    dropout.apply(a, weights, place);
    narrow<Element>(p, weights);
    pin(p);
  }

  DEVICE void keep_no_weights() {
    finish_pv();
#pragma unroll
    for (u32& pair : p) pair = 0;
    pin(p);
  }

  DEVICE void start_pv() {
    using VTile = Tile<sizeof(Element) == 1 ? Features::kDimV : Cfg::kKeys>;  // 8-bit V is transposed
    wait_for_operand(v_ring);
    accumulate_product<Element>(o, p, VTile{v_ring.address()}, o_is_live);
  }

  DEVICE void finish_pv() {
    await_products<0>(o, p);
    v_ring.release();
  }

  DEVICE void rescale_output() {
#pragma unroll
    for (int i = 0; i < Features::kDimV / 2; ++i) o[i] *= softmax.rescale[i / 2 % 2];
    flushed.rescale(softmax.rescale);
  }

  DEVICE void store(const Ending& ending) { flushed.restore(o), output.store(ending, o); }

  template <class Region> static DEVICE void wait_for_operand(const Ring<Region>& ring) {
    ring.wait_full();
    if (Cfg::kOperandsByCopyAsync) ptx::fence_async_shared();  // the threads that copied cannot wait to do it
  }

  DEVICE Place<Layout> place_of_tile() const {
    Place<Layout> place{work.sequence.batch};
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      const int row = Layout::row(l);
      const bool left_over = kLoadedRows < kWarpgroupRows && row >= kLoadedRows;  // such rows count as padding
      place.head[l] = work.head + row % Cfg::kPack;
      place.line[l] = left_over ? a.seq_q : work.strip(slot).tokens.begin + row / Cfg::kPack;
    }
    place.first = work.keys.token + Layout::first_column();
    return place;
  }

  const AttentionArgs& a;
  int slot;
  Turns<Cfg::kWarpgroups, Cfg::kPingpong> turns;
  WorkMailbox mailbox;
  Queries q;
  KRing k_ring;
  VRing v_ring;
  BiasRing bias_ring;
  ScoreFunction function;
  OutputWriter output;
  FlushedOutput flushed;

  Work work, next;
  Segment segment;
  SpeculativeSoftmax<Layout, Cfg::kGainLog2, Cfg::kExactMax> softmax;
  Dropout<Layout> dropout;
  u32 p[Cfg::kKeys * sizeof(Element) / 8];
  OutputRegisters o = {};  // if it starts undefined, NVRTC 12.6 to 12.8 serialises every wgmma of the kernel
  bool o_is_live;          // the first P V of an item, of a segment or after a flush overwrites `o`
};
