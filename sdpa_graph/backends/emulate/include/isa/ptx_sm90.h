// Stands in for kernels/isa/ptx_sm90.h.
#pragma once

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "these instructions need sm_90a"
#endif

namespace ptx {

DEVICE bool elect() {
  emu::sync_wave();
  return thread_index() % 32 == 0;
}
DEVICE void barrier_sync(int id, int threads) { emu::named_barrier(id, threads, true); }
DEVICE void barrier_arrive(int id, int threads) { emu::named_barrier(id, threads, false); }
DEVICE int cluster_rank() { return emu::place(emu::kRank); }
DEVICE void cluster_arrive() { emu::cluster_arrive(true); }
DEVICE void cluster_wait() { emu::cluster_wait(); }
DEVICE void cluster_sync() { emu::cluster_arrive(false), emu::cluster_wait(); }
template <int kCount> DEVICE void grow_registers() { emu::set_registers(kCount, true); }
template <int kCount> DEVICE void shrink_registers() { emu::set_registers(kCount, false); }
DEVICE void store_two_matrices(u32 address, u32 first, u32 second) {
  const u32 r[] = {first, second};
  emu::store_matrices(address, r, 2, false);
}

DEVICE void mbarrier_init(u32 barrier, int count) { emu::mbarrier_init(barrier, count); }
DEVICE void fence_mbarrier_init() { emu::fence_mbarrier_init(); }
DEVICE void mbarrier_arrive(u32 barrier) { emu::mbarrier_arrive(barrier, 0, cluster_rank()); }
DEVICE void mbarrier_arrive_expect(u32 barrier, int bytes) { emu::mbarrier_arrive(barrier, bytes, cluster_rank()); }
DEVICE void mbarrier_arrive_at(u32 barrier, int rank) { emu::mbarrier_arrive(barrier, 0, rank); }
DEVICE void store_at(u32 to, Chunk x, u32 barrier, int rank) { emu::store_at(to, x, barrier, rank); }
DEVICE void mbarrier_wait(u32 barrier, u32 parity) { emu::mbarrier_wait(barrier, parity); }
DEVICE void mbarrier_wait_cluster(u32 barrier, u32 parity) { emu::mbarrier_wait(barrier, parity); }

DEVICE void fence_async_shared() { emu::fence_async_shared(); }
DEVICE void fence_async_global() {}

enum class Eviction : u64 { kNormal, kFirst };
DEVICE void copy_async(u32 to, const void* from, bool valid, Eviction) { copy_async(to, from, valid); }
DEVICE void copy_async_arrive(u32 barrier) { emu::copy_async_arrive(barrier); }

struct Corner {
  int at[5];
};

DEVICE void prefetch_map(const TensorMap& map) { emu::check_map(map); }
DEVICE void tensor_prefetch(const TensorMap& map, Corner) { emu::check_map(map); }
DEVICE void tensor_load(u32 to, const TensorMap& map, Corner c, u32 barrier, Eviction) {
  emu::tensor_load(to, map, c.at, barrier, 1u << cluster_rank());
}
DEVICE void tensor_load_multicast(u32 to, const TensorMap& map, Corner c, u32 barrier, Eviction, u16 blocks) {
  emu::tensor_load(to, map, c.at, barrier, blocks);
}
DEVICE void tensor_store(const TensorMap& map, Corner c, u32 from, Eviction) { emu::tensor_store(map, c.at, from); }

DEVICE void prefetch_line(const void* from) { (void)*static_cast<const volatile char*>(from); }
DEVICE void bulk_prefetch(const void* from, int bytes) {  // reads both ends, so that a wild or misaligned range faults
  if (bytes <= 0 || bytes % 16) trap();
  const volatile Chunk* chunks = static_cast<const Chunk*>(from);
  (void)(chunks[0].word[0] + chunks[bytes / 16 - 1].word[3]);
}
DEVICE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) { emu::bulk_load(to, from, bytes, barrier); }
DEVICE void bulk_store(void* to, u32 from, int bytes) { emu::bulk_store(to, from, bytes, false); }
DEVICE void bulk_add_floats(void* to, u32 from, int bytes) { emu::bulk_store(to, from, bytes, true); }
DEVICE void load_past_l1(float* x, const void* from) { __builtin_memcpy(x, from, 16); }
DEVICE void store_past_l1(void* to, const float* x) { __builtin_memcpy(to, x, 16); }
DEVICE void count_release(int* counter) { emu::atomic_add(counter, 1); }
DEVICE void discard_line(void* line) { __builtin_memset(line, 0xff, 128); }  // NaN, in case it is read again
DEVICE void bulk_commit() { emu::bulk_commit(); }
template <int kPending> DEVICE void bulk_wait_read() { emu::bulk_wait(kPending, true); }
template <int kPending> DEVICE void bulk_wait() { emu::bulk_wait(kPending, false); }

DEVICE void pin(float&) {}
DEVICE void pin(int&) {}
DEVICE void pin(u32&) {}

}  // namespace ptx
