// A warpgroup's accumulators, and its products of tiles. Nothing here knows how a tile came to shared memory.
#pragma once

#include "hopper/tile.h"
#include "isa/ptx_wgmma.h"

// Where a warpgroup keeps a 64 x kColumns accumulator: a thread has two rows, and two adjacent columns in each 8.
template <int kColumns, bool kRowsAreKeys = false, bool kRowsAreAdjacentTokens = true> struct AccumulatorLayout {
  static constexpr int kLines = 2, kPerLine = kColumns / 4, kLaneBits = 6;
  static constexpr bool kKeyLines = kRowsAreKeys, kPairedLines = kRowsAreAdjacentTokens;

  static DEVICE constexpr int offset(int e) { return e / 2 * 8 + e % 2; }
  static DEVICE constexpr int index(int line, int e) { return e / 2 * 4 + line * 2 + e % 2; }
  static DEVICE int row(int line) {
    u32 thread = warpgroup_thread();
    return thread / kWaveSize * 16 + thread % kWaveSize / 4 + line * 8;
  }
  static DEVICE int first_column() { return warpgroup_thread() % 4 * 2; }

  static DEVICE float max_across(float x) {
    x = fmaxf(x, shuffle_xor(x, 1));
    return fmaxf(x, shuffle_xor(x, 2));
  }
  static DEVICE float sum_across(float x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
  }
};

template <class T, int N> DEVICE void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) ptx::pin(registers[i]);
}

// Waits until at most kPending committed groups of products are running, and hands their registers back.
template <int kPending, class... Registers> DEVICE void await_products(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
}

// Rounds an accumulator into the left operand of the next product. In 8 bits, a thread's four values in each 16
// columns are not the four that the instruction expects, so the right operand's rows must be permuted to match.
template <class T, int N> DEVICE void narrow(u32 (&operand)[N * sizeof(T) / 4], const float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N * int(sizeof(T)) / 4; ++i) {
    int at = i / 2 * 8 + i % 2 * 2;
    if constexpr (sizeof(T) == 2) operand[i] = pack2<T>(x[2 * i], x[2 * i + 1]);
    else operand[i] = pack2<T>(x[at], x[at + 1]) | pack2<T>(x[at + 4], x[at + 5]) << 16;
  }
}

// The address that a lane gives to move step `step` (32 bytes) of a warpgroup's 64 rows as four matrices.
template <int kRows> DEVICE u32 operand_address(Tile<kRows> tile, int step) {
  u32 thread = thread_index(), row = thread % kWarpgroupThreads / kWaveSize * 16 + thread % 16;
  return tile.stepped(tile.chunk(row, thread / 16 % 2), step);
}

// 64 rows of a tile that many products take as their left operand. The first kHeld of its kSteps are read once into
// registers, which spares shared memory's bandwidth.
template <class T, int kRows, int kSteps, int kHeld, class Right = T> struct LeftOperand {
  Tile<kRows> tile;
  // If they start undefined, ptxas 13.0 may give these registers to another product's operand while they are in use.
  u32 held[4 * greater(kHeld, 1)] = {};

  DEVICE void load(Tile<kRows> from) {
    tile = from;
#pragma unroll
    for (int step = 0; step < kHeld; ++step) ptx::load_matrices<false>(held + 4 * step, operand_address(tile, step));
    if (kHeld > 0) ptx::fence_async_shared();  // the tile may now be released: see Ring::release_after_loads
  }

  // Starts d = this * transpose(right), as one group.
  template <int N> DEVICE void times_transposed(float (&d)[N / 2], Tile<N> right) {
    times_transposed(d, right, [] {});
  }

  // The same, where more_steps() adds to `d` within the group.
  template <int N, class More> DEVICE void times_transposed(float (&d)[N / 2], Tile<N> right, More more_steps) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < kHeld) ptx::Wgmma<T, N, Right>::template run<false>(d, held + 4 * step, right.along(step), step > 0);
      else ptx::Wgmma<T, N, Right>::template run<false, false>(d, tile.along(step), right.along(step), step > 0);
    }
    more_steps();
    ptx::wgmma_commit();
  }
};

// Starts d (+)= left * right, as one group. An 8-bit right operand must be stored transposed.
template <class T, int kRegisters, int kWords, int kRows>
DEVICE void accumulate_product(float (&d)[kRegisters], u32 (&left)[kWords], Tile<kRows> right, bool accumulate = true) {
  constexpr bool kDown = sizeof(T) == 2;
  pin(d), pin(left);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step)
    ptx::Wgmma<T, 2 * kRegisters>::template run<kDown>(d, left + 4 * step, kDown ? right.down(step) : right.along(step),
                                                       accumulate || step > 0);
  ptx::wgmma_commit();
}
