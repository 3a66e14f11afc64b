// Scales and stores the rows of dQ, dK or dV, and in FP8 finds their amax.
#pragma once

#include "hopper/backward_work.h"
#include "hopper/store.h"

enum Gradient { kDq, kDk, kDv };

// It lasts for the whole kernel, since reading FP8's scales and raising an amax are trips to global memory, which would
// stall every item.
template <Gradient kGradient> class GradientWriter {
 public:
  DEVICE GradientWriter(const BackwardParams& p, float attn_scale)
      : p(p), plain_scale(kGradient == kDv ? dropout_scale(p.attention) : attn_scale) {
    if (Features::kFp8) state() = {scale() * as_float(fp8().scale), 0.f};
  }

  // What the sum of products lacks: in FP8, the descales of its two factors.
  DEVICE float scale() const {
    const auto& descales = p.attention.fp8;
    if (!Features::kFp8) return plain_scale;
    if (kGradient == kDv) return as_float(descales.descale_s) * as_float(p.fp8.descale_do);
    return as_float(p.fp8.descale_dp) * as_float(kGradient == kDq ? descales.descale_k : descales.descale_q);
  }

  // As `store_line`.
  template <class T, int N> DEVICE void store(T* row, const float (&x)[N], int line, int columns = 2 * N) const {
    store_line(row, x, line, Features::kFp8 ? state().to_storage : plain_scale, columns);
    if (Features::kFp8 && row) state().largest = fmaxf(state().largest, largest_magnitude(x, line));
  }

  // A whole warp calls this together, after its last row.
  DEVICE void finish() const {
    if (Features::kFp8) raise_amax(fp8().amax, state().largest * fabsf(scale()));
  }

 private:
  struct alignas(8) Fp8State {
    float to_storage, largest;
  };

  // A thread keeps it in shared memory, since the main loop needs every register.
  static DEVICE Fp8State& state() {
    constexpr int kOffset = Shared::Writers::kOffset + kGradient * Shared::Writers::kStageBytes;
    return shared_as<Fp8State>(kOffset)[opaque_thread_index() % (kWarpgroups * kWarpgroupThreads)];
  }
  DEVICE const Fp8GradientArg& fp8() const {
    return kGradient == kDq ? p.fp8.dq : kGradient == kDk ? p.fp8.dk : p.fp8.dv;
  }

  const BackwardParams& p;
  float plain_scale;
};
