// Sums dQ over key tiles, when the pass that owns the keys computes each tile's share of it.
//
// A query tile's running sum is kept in the workspace, in fp32 and in the accumulator's own order. Its unit is a strip:
// the 16 rows of one warp. A consumer warpgroup writes its piece of a share to an outbox in shared memory. A producer
// warp, the warpgroup's agent, then has the copy engine add the outbox's live strips to the sum.
//
// With Cfg::kOrdered the key tiles add in turn, lowest first, and a counter for each piece says whose turn it is. That
// makes reruns identical, and saves two passes. The first tile stores its share, so nothing is zeroed beforehand. The
// last one fetches the sum, adds its share and writes dQ, so nothing is converted afterwards. In a loose order the
// tiles between those two wait only for the first, so they can follow each other closely while the sum is in L2.
//
// Otherwise the sums start as zeros, tiles add in any order, and dq_finish.h converts the sums.
#pragma once

#include "hopper/backward_output.h"

constexpr int kStripRows = 16;

DEVICE int strips_in(const Sequence& s) { return ceil_div(s.len_q, kStripRows); }
DEVICE int strips_in(const Sequence& s, const Step& step) {
  return lesser(strips_in(s) - step.tile.token / kStripRows, kStream / kStripRows);
}

// A warpgroup's piece of a query tile's dQ: half of the rows if there are 128, else half of the features.
struct DqPiece {
  static constexpr bool kByRows = kStream > kWarpgroupRows;
  static constexpr int kColumns = kByRows ? Features::kDimQk : ceil_div(Features::kDimQk, 64) * 32;
  static constexpr bool kWhole = kByRows || 2 * kColumns == Features::kDimQk;  // else the second piece is narrower
  using Registers = float[kColumns / 2];

  int warpgroup;

  DEVICE int first_row() const { return kByRows ? warpgroup * kWarpgroupRows : 0; }
  DEVICE int first_column() const { return kByRows ? 0 : warpgroup * kColumns; }
  DEVICE int columns() const { return kWhole ? kColumns : clamp(Features::kDimQk - first_column(), 0, kColumns); }

  // The piece's live strips, their size and their offset, in a tile whose first `strips` strips are live.
  DEVICE int own_strips(int strips) const {
    return clamp(strips - first_row() / kStripRows, 0, kWarpgroupRows / kStripRows);
  }
  DEVICE int bytes(int strips) const { return own_strips(strips) * kStripRows * columns() * 4; }
  DEVICE int offset(int strips) const { return warpgroup * DqPiece{0}.bytes(strips); }

  // A strip is stored as one 16-byte chunk from each lane for each 8 columns.
  DEVICE int chunk(int group) const {
    u32 thread = thread_index();
    return (thread % kWarpgroupThreads / kWaveSize * (columns() / 8) + group) * kWaveSize + thread % kWaveSize;
  }

  DEVICE void write(Chunk* to, const Registers& dq) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j)
      if (8 * j < columns())
        to[chunk(j)] = {bit_cast<u32>(dq[4 * j]), bit_cast<u32>(dq[4 * j + 1]), bit_cast<u32>(dq[4 * j + 2]),
                        bit_cast<u32>(dq[4 * j + 3])};
  }

  DEVICE void add(Registers& dq, const Chunk* from) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      Chunk four = 8 * j < columns() ? from[chunk(j)] : Chunk{{0, 0, 0, 0}};
#pragma unroll
      for (int i = 0; i < 4; ++i) dq[4 * j + i] += bit_cast<float>(four.word[i]);
    }
  }

  DEVICE void store(const BackwardParams& p, const Sequence& sequence, const Step& step, const Registers& dq,
                    const GradientWriter<kDq>& writer) const {
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      int query = step.tile.token + first_row() + AccumulatorLayout<kColumns>::row(l);
      auto* row = row_of<Cfg::Dq>(p.dq, sequence.batch, step.head, query) + first_column();
      writer.store(query < sequence.len_q ? row : nullptr, dq, l, columns());
    }
  }
};

// The sums of one sequence. They are packed by live length, so a bound on the total length bounds their size.
class DqSums {
 public:
  // A whole warp calls this together.
  DEVICE DqSums(const BackwardParams& params, const Sequence& sequence) : p(params), head_strips(strips_in(sequence)) {
    first =
        total_before(p.attention, sequence.batch, [](const Sequence& s) { return strips_in(s); }) * p.attention.heads;
  }

  // The sum of a step's query tile, which has `strips` live strips. Lengths that break the caller's bound give wrong
  // sums, but stay inside the workspace.
  DEVICE char* of(const Step& step, int strips) const {
    i64 strip = lesser(first + i64(step.head) * head_strips + step.tile.token / kStripRows, p.dq_strips - strips);
    return p.dq_sums + strip * (kStripRows * Features::kDimQk * 4);
  }

 private:
  const BackwardParams& p;
  int head_strips;
  i64 first;
};

// A key tile's place among those that add to a query tile.
struct DqTurn {
  int place;
  bool last;

  DEVICE DqTurn(const AttentionArgs& a, const Work& work, const Step& step) {
    Range keys = Band(a, work.sequence).keys(step.tile.tokens());
    place = work.token / kResident - keys.begin / kResident;
    last = Cfg::kOrdered && work.token + kResident >= keys.end;
  }
};

// A warpgroup fills its outbox, or on its last turn reads the sum from it; the agent empties it.
using Outbox = Ring<Shared::Outbox>;
using SumArrival = Ring<Shared::SumArrival>;

// An agent's message that its addition is complete, and the next key tile may add. Raising the counter takes a slow
// fence, so a third warp does it, in `publish_handovers`.
struct alignas(16) Handover {
  int* counter;  // null when the work has run out
};
using HandoverMailbox = Mailbox<Shared::Handover, Handover>;

// The consumers' side.
class DqSender {
 public:
  DEVICE DqSender(const BackwardParams& p, int warpgroup, float attn_scale)
      : piece{warpgroup}, writer(p, attn_scale), outbox(warpgroup), arrival(warpgroup) {}

  DqPiece piece;
  GradientWriter<kDq> writer;

  // Waits until the outbox is ready for `send`, while the product still runs.
  DEVICE DqTurn prepare(const BackwardParams& p, const Work& work, const Step& step) {
    const DqTurn turn(p.attention, work, step);
    if (!turn.last) outbox.wait_empty();
    else if (turn.place > 0) arrival.wait_full(), arrival.advance();
    return turn;
  }

  DEVICE void send(const BackwardParams& p, const Work& work, const Step& step, DqTurn turn, DqPiece::Registers& dq) {
    if (!turn.last) {
      piece.write(shared_as<Chunk>(outbox.offset()), dq);
      hand_over();
      return;
    }
    if (turn.place > 0) {
      piece.add(dq, shared_as<Chunk>(outbox.offset()));
      hand_over();
    }
    piece.store(p, work.sequence, step, dq, writer);
  }

 private:
  DEVICE void hand_over() {
    outbox.mark_full();
    outbox.advance();
  }

  Outbox outbox;
  SumArrival arrival;
};

// A sum that has been read for the last time need not go from L2 to memory.
DEVICE void discard(char* sum, int bytes) {
  constexpr int kLineBytes = 128;
  const int first = -u32(u64(sum)) % kLineBytes;  // a line that it shares with another sum stays
#pragma unroll 1
  for (int at = first + lane_index() * kLineBytes; at + kLineBytes <= bytes; at += kWaveSize * kLineBytes)
    ptx::discard_line(sum + at);
}

// Follows one consumer warpgroup's steps, and moves its pieces between the outbox and the workspace.
DEVICE void run_dq_agent(const BackwardParams& p, int warpgroup) {
  const AttentionArgs& a = p.attention;
  WorkMailbox mailbox;
  Outbox outbox(warpgroup);
  SumArrival arrival(warpgroup);
  HandoverMailbox handover(warpgroup);
  DqPiece piece{warpgroup};
  for (Work work = mailbox.receive(a); work.exists(); work = mailbox.receive(a)) {
    DqSums sums(p, work.sequence);
    work.for_each_step(p, [&](const Step& step) {
      DqTurn turn(a, work, step);
      if (turn.last && turn.place == 0) return;
      int strips = strips_in(work.sequence, step), bytes = piece.bytes(strips);
      char* sum = sums.of(step, strips) + piece.offset(strips);
      i64 tile =
          (i64(work.sequence.batch) * a.heads + step.head) * ceil_div(a.seq_q, kStream) + step.tile.token / kStream;
      int* counter = reinterpret_cast<int*>(p.dq_counters) + tile * kWarpgroups + warpgroup;
      if (Cfg::kOrdered && turn.place > 0) {
        const int earlier = p.is_loose && !turn.last ? 1 : turn.place;
        while (load_acquire(counter) < earlier) pause();
        ptx::fence_async_global();
      }
      if (turn.last) {
        arrival.expect(bytes);
        if (bytes && ptx::elect()) ptx::bulk_load(outbox.address(), sum, bytes, arrival.full());
        arrival.advance();
      }
      outbox.wait_full();
      ptx::fence_async_shared();  // orders the consumers' writes before the copy; in their own code it would stall them
      if (!turn.last && bytes && ptx::elect()) {
        if (Cfg::kOrdered && turn.place == 0) ptx::bulk_store(sum, outbox.address(), bytes);
        else ptx::bulk_add_floats(sum, outbox.address(), bytes);
        ptx::bulk_commit();
        ptx::bulk_wait_read<0>();
      }
      outbox.release();
      if (turn.last) discard(sum, bytes);
      else if (Cfg::kOrdered) ptx::bulk_wait<0>(), handover.send({counter});
    });
  }
  ptx::bulk_wait<0>();
  if (Cfg::kOrdered) handover.send({nullptr});
}

DEVICE void publish_handovers() {
  HandoverMailbox first(0), second(1);
  auto publish = [](Handover message) {
    if (message.counter && ptx::elect()) ptx::count_release(message.counter);
    return message.counter != nullptr;
  };
  while (publish(first.receive()) & publish(second.receive())) {
  }
}
