// A consumer warpgroup's 64 rows of Q, as the left operand of Q K^T.
#pragma once

#include "hopper/forward_work.h"
#include "hopper/half_queries.h"

class Queries {
  static constexpr int kSteps = steps_of(Features::kDimQk);
  static constexpr bool kAllInRegisters = Cfg::kHeld == kSteps;

 public:
  DEVICE explicit Queries(int warpgroup) : warpgroup(warpgroup), ring(warpgroup) {
    if (kLoadedRows < kWarpgroupRows) zero_rows_left_over();
  }

  // Takes the next item's.
  DEVICE void open() {
    ring.wait_full();
    if constexpr (kQueriesBecomeHalf) convert({ring.address()});
    operand.load({ring.address()});
    if (kAllInRegisters) pin(operand.held), ring.release();
  }

  // Call this once the item's last Q K^T has finished.
  DEVICE void close() {
    if (!kAllInRegisters) ring.release();
  }

  DEVICE void start_scores(Scores<ScoreLayout>& s, Tile<Cfg::kKeys> k) { operand.times_transposed(s, k); }

  DEVICE void undo_scaling(Scores<ScoreLayout>& s) const { half.undo_scaling(s); }

 private:
  // A pack that does not divide 64 leaves rows that are never loaded. Their results are discarded, but their scores
  // have a say in when the warp moves its softmax's reference, so what an earlier kernel left there would change the
  // rounding of other rows. Each warp zeroes its own, in every stage.
  DEVICE void zero_rows_left_over() const {
    const int row = warpgroup_thread() / 2, half = warpgroup_thread() % 2;
    QRing stages = ring;
    for (int stage = 0; stage < Shared::Q::kStages; ++stage, stages.advance())
      for (int step = 0; step < kSteps; ++step)
        if (row >= kLoadedRows) chunk_at(Tile<kWarpgroupRows>{stages.address()}.chunk(row, 2 * step + half)) = Chunk{};
    ptx::fence_async_shared();
    ptx::sync_warp();
  }

  // Rewrites the tile as fp16. Each warp converts its own 16 rows, and word i of a fragment is of line i % 2.
  DEVICE void convert(Tile<kWarpgroupRows> tile) {
    u32 words[4];
    half = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::load_matrices<false>(words, operand_address(tile, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) half.measure(i % 2, words[i]);
    }
    half.choose_scales();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::load_matrices<false>(words, operand_address(tile, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = half.converted(i % 2, words[i]);
      ptx::store_matrices<false>(operand_address(tile, step), words);
    }
    ptx::sync_warp();
    if (kAllInRegisters) return;
    ptx::fence_async_shared();
    ptx::barrier_sync(1 + Cfg::kWarpgroups + warpgroup, kWarpgroupThreads);  // `Turns` has the barriers before these
  }

  int warpgroup;
  QRing ring;
  LeftOperand<Element, kWarpgroupRows, kSteps, Cfg::kHeld> operand;
  HalfQueries<ScoreLayout> half;
};
