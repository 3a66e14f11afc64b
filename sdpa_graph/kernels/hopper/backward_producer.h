// The backward kernel's producer warps.
#pragma once

#include "hopper/backward_query_values.h"
#include "hopper/dq.h"
#include "hopper/padding.h"
#include "hopper/unseen_keys.h"

class BackwardLoader {
 public:
  DEVICE explicit BackwardLoader(const BackwardParams& params) : p(params), a(params.attention) {
    if (Features::kFp8 && Shifts::kAreAddends) fp8_inverse_scale = 1.f / ScoreFunction(a).make_invertible();
  }

  // Takes the next item only when it has started the last loads of this one, so that items start in the order in
  // which they were claimed.
  DEVICE void run() {
    WorkList<ResidentSide> list(a, p.schedule);
    WorkMailbox mailbox;
    while (true) {
      Work work = work_of(p, list.next());
      mailbox.send(work);
      if (!work.exists()) return;
      // The resident tiles' buffers are the last to come free, so the first streamed tiles go ahead of them.
      bool has_resident = false;
      Streams streams = streams_of(work.sequence);
      work.for_each_step(p, [&](const Step& step) {
        if constexpr (Cfg::kOwnsKeys) stream_queries(work.sequence, streams, step);
        else stream_keys(work.sequence, streams, step);
        if (!has_resident) load_resident(work);
        has_resident = true;
        if (Shared::Bias::kStages > 0) BackwardBias::load(bias_ring, a, p.bias, work.corner(step));
      });
    }
  }

 private:
  // Where a sequence starts in each streamed tensor. In a ragged batch that takes a read, too slow for every step.
  struct Streams {
    RowSource q_or_k, do_or_v;
    const float* stats;
  };

  DEVICE Streams streams_of(const Sequence& s) const {
    int rows = ResidentSide::streamed(s);
    return {{Cfg::kOwnsKeys ? p.q : p.k, s.batch, 0, rows},
            {Cfg::kOwnsKeys ? p.d_o : p.v, s.batch, 0, rows},
            row_of<float>(a.stats, s.batch, 0, 0)};
  }

  DEVICE void load_resident(const Work& work) {
    constexpr auto kOnce = ptx::Eviction::kFirst;
    const Sequence& s = work.sequence;
    if constexpr (Cfg::kOwnsKeys) {
      if (kNeedsDs) load_keys<kPanelsV>(v_ring, {p.v, s.batch, work.head / a.v_group, s.len_kv}, s, work.token, kOnce);
      load_keys<kPanelsQK>(k_ring, {p.k, s.batch, work.head / a.k_group, s.len_kv}, s, work.token, kOnce);
    } else {
      load_tile<kQueries, kPanelsV>(do_ring, RowSource(p.d_o, s.batch, work.head, s.len_q), work.token, kOnce);
      load_tile<kQueries, kPanelsQK>(q_ring, RowSource(p.q, s.batch, work.head, s.len_q), work.token, kOnce);
      do_ring.advance(), q_ring.advance();
    }
  }

  DEVICE void stream_keys(const Sequence& sequence, const Streams& streams, const Step& step) {
    load_keys<kPanelsQK>(k_ring, streams.q_or_k.of_head(step.head / a.k_group), sequence, step.tile.token);
    load_keys<kPanelsV>(v_ring, streams.do_or_v.of_head(step.head / a.v_group), sequence, step.tile.token);
  }

  template <int kPanels, class Ring>
  DEVICE void load_keys(Ring& ring, const RowSource& source, const Sequence& sequence, int first_key,
                        ptx::Eviction eviction = ptx::Eviction::kNormal) {
    load_seen_keys<kKeys, kPanels>(ring, landing, source, a, sequence, first_key, eviction);
    ring.advance();
  }

  // Q and dO, with their Stats and deltas. Those are read first, so that the reads overlap the wait for a free stage.
  DEVICE void stream_queries(const Sequence& sequence, const Streams& streams, const Step& step) {
    constexpr int kPerLane = Shifts::kPerLane;
    float stats[kPerLane], deltas[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int query = step.tile.token + i * kWaveSize + lane_index();
      bool live = query < sequence.len_q;
      stats[i] = live ? streams.stats[step.head * a.stats.stride[1] + query * a.stats.stride[2]] : -infinity();
      deltas[i] = live && kNeedsDs ? *delta_of(a, p.deltas, sequence.batch, step.head, query) : 0.f;
    }

    // If dO's stage may come free later than Q's, then Q's shifts must not wait for it.
    constexpr bool kDoLags = Shared::DO::kStages < Shared::Q::kStages || !Cfg::kFusedDq;
    auto load_do = [&] { load_tile<kQueries, kPanelsV>(do_ring, streams.do_or_v.of_head(step.head), step.tile.token); };
    load_tile<kQueries, kPanelsQK>(q_ring, streams.q_or_k.of_head(step.head), step.tile.token);
    if (!kDoLags) load_do();
    Shifts(q_ring).write(stats, Features::kFp8 ? fp8_inverse_scale : p.inverse_scale);
    q_ring.mark_full();
    if (kDoLags) load_do();
    if (kNeedsDs) Deltas(do_ring).write(deltas), do_ring.mark_full();
    q_ring.advance(), do_ring.advance();
  }

  const BackwardParams& p;
  const AttentionArgs& a;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  DoRing do_ring;
  BiasRing bias_ring;
  Landing landing;
  float fp8_inverse_scale = 0.f;  // the host cannot know it, since the descales are on the device
};

// Zeroes the rows of a gradient that lie outside `covered(sequence)`.
template <class T, int kFeatures, class Covered>
DEVICE void zero_uncovered(const AttentionArgs& a, const TensorArg& t, int heads, bool keys, Covered covered) {
  int tokens = keys ? a.seq_kv : a.seq_q;
  for_each_run(a, heads, tokens, [&](const Sequence& s, int head, Range rows) {
    rows.end = lesser(rows.end, stored_rows(t, keys ? s.len_kv : s.len_q, tokens));
    zero_rows<T, kFeatures>(t, s.batch, head, rows, covered(s));
  });
}

// Padding, and the queries of tiles that no key tile meets.
DEVICE void zero_unwritten_rows(const BackwardParams& p) {
  const AttentionArgs& a = p.attention;
  auto live_keys = [](const Sequence& s) { return Range{0, s.len_kv}; };
  if (Features::kLengths && Cfg::kOwnsKeys && !(Cfg::kParts && p.dk_parts)) {
    if (Cfg::kKeyGradient) zero_uncovered<Cfg::Dk, Features::kDimQk>(a, p.dk, a.heads / a.k_group, true, live_keys);
    if (Cfg::kValueGradient) zero_uncovered<Cfg::Dv, Features::kDimV>(a, p.dv, a.heads / a.v_group, true, live_keys);
  }
  if ((Cfg::kFusedDq || !Cfg::kOwnsKeys) && p.has_unwritten_queries) {
    zero_uncovered<Cfg::Dq, Features::kDimQk>(a, p.dq, a.heads, false, [&](const Sequence& s) {
      Range met =
          Cfg::kOrdered ? Tiles<kStream>::covering(Band(a, s).queries(live_keys(s))).tokens() : Range{0, s.len_q};
      return Range{met.begin, lesser(met.end, s.len_q)};
    });
  }
}

DEVICE void produce(const BackwardParams& p, int warp) {
  if (warp == 0) {
    BackwardLoader(p).run();
    zero_unwritten_rows(p);
    // Whatever follows in the stream waits for this launch alone, so this one must outlast the one that it overlaps.
    wait_for_previous_kernel();
  } else if (Cfg::kFusedDq && warp <= kWarpgroups) {
    run_dq_agent(p, warp - 1);
  } else if (Cfg::kOrdered) {
    publish_handovers();
  }
}
