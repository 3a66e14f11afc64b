// Where a consumer thread keeps O in fp32, while its registers start afresh on the next keys of the same item.
#pragma once

#include "hopper/forward_work.h"

DEVICE u32 consumer_thread() { return opaque_thread_index() - Cfg::kProducerWarpgroups * kWarpgroupThreads; }

// The thread's registers of O, and for forward_segments.h the totals of its two rows. They lie in shared memory as far
// as that has room, and the rest in the workspace. Make one where it is used, or its addresses would hold registers.
class Carry {
 public:
  DEVICE explicit Carry(char* workspace) {
    const u32 thread = consumer_thread();
    in_shared = shared_as<Floats>(Shared::Carry::kOffset) + thread;
    in_workspace =
        reinterpret_cast<Floats*>(workspace) + (block_index() * (kChunks - kSharedChunks) * kThreads + thread);
  }

  DEVICE RowTotal& total(int line) const { return reinterpret_cast<RowTotal*>(chunk(0))[line]; }

  DEVICE void save(const OutputRegisters& o, int groups = kGroups) const {
#pragma unroll
    for (int n = 0; n < groups; ++n) {
      if (kFirst + n >= kSharedChunks) ptx::store_past_l1(chunk(kFirst + n), o + 4 * n);
      else *chunk(kFirst + n) = {o[4 * n], o[4 * n + 1], o[4 * n + 2], o[4 * n + 3]};
    }
  }

  // Adds what is saved to `o`, times a weight for each line.
  DEVICE void add_to(OutputRegisters& o, const float (&weight)[2], int groups = kGroups) const {
#pragma unroll
    for (int n = 0; n < groups; ++n) {
      Floats saved;
      if (kFirst + n >= kSharedChunks) ptx::load_past_l1(saved.at, chunk(kFirst + n));
      else saved = *chunk(kFirst + n);
#pragma unroll
      for (int i = 0; i < 4; ++i) o[4 * n + i] = fmaf(saved.at[i], weight[i / 2], o[4 * n + i]);
    }
  }

  // Leaves `o` plus what was saved, times a weight for each line. `o` is then spent.
  DEVICE void absorb(OutputRegisters& o, const float (&weight)[2]) const {
    if (kSharedChunks == kChunks || wave_any(weight[0] != 1.f || weight[1] != 1.f)) return add_to(o, weight), save(o);
    // L2 can do the workspace's additions itself, and then nothing waits for it.
#pragma unroll
    for (int n = kSharedChunks; n < kGroups; ++n) ptx::reduce_add4(chunk(n)->at, o + 4 * n);
    add_to(o, weight, kSharedChunks), save(o, kSharedChunks);
  }

 private:
  struct alignas(16) Floats {
    float at[4];
  };
  static constexpr int kThreads = Cfg::kWarpgroups * kWarpgroupThreads, kGroups = Features::kDimV / 8;
  static constexpr int kFirst = Features::kFp8 ? 0 : 1;  // the totals come before O
  static constexpr int kChunks = kFirst + kGroups, kSharedChunks = Shared::Carry::kStages;

  DEVICE Floats* chunk(int n) const {
    return n < kSharedChunks ? in_shared + n * kThreads : in_workspace + (n - kSharedChunks) * kThreads;
  }

  Floats *in_shared, *in_workspace;
};
