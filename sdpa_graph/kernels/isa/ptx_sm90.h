// The instructions that came with sm_90, one function each: clusters, mbarriers and the copy engine (TMA).
#pragma once

namespace ptx {

// ---- Warps, blocks and clusters

// True in one lane of a converged warp, always the same one.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
DEVICE void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}
// Its two halves, without its fence for memory, which takes a trip to L2. They publish only what fence_mbarrier_init
// covers.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// As store_matrices, for two matrices, whose rows' addresses come from lanes 0 to 15.
DEVICE void store_two_matrices(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// ---- mbarrier

DEVICE void mbarrier_init(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Arrives at the same barrier in the cluster's block `rank`.
DEVICE void mbarrier_arrive_at(u32 barrier, int rank) {
  asm volatile(
      "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}
// Writes 16 bytes at the same address in the cluster's block `rank`, and counts them at the same barrier there.
DEVICE void store_at(u32 to, Chunk x, u32 barrier, int rank) {
  asm volatile(
      "{ .reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2; "
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [a], {%3, %4, %5, %6}, [b]; }" ::"r"(to),
      "r"(barrier), "r"(rank), "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
      : "memory");
}
// Returns once the phase of this parity is complete. A new barrier counts as having completed one of parity 1.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
// The same, for what other blocks of the cluster have written.
DEVICE void mbarrier_wait_cluster(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::
          "r"(barrier),
      "r"(parity)
      : "memory");
}

// ---- The copy engine

// Order this thread's ordinary accesses with those of the copy engine and the tensor cores.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// What `createpolicy.fractional` gives for a fraction of 1.
enum class Eviction : u64 { kNormal = 0x10ull << 56, kFirst = 0x12f0ull << 48 };

// copy_async, with a say in what L2 keeps. `to` must not be a sum with a term that is the same across the warp: ptxas
// 13.0 would put that term in the policy's place, and write an illegal instruction.
DEVICE void copy_async(u32 to, const void* from, bool valid, Eviction eviction) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, "
      "skip, %3; }" ::"r"(to),
      "l"(from), "r"(u32(valid)), "l"(u64(eviction))
      : "memory");
}

// Arrives at the barrier once this thread's copy_async so far have landed.
DEVICE void copy_async_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// A box's first element, innermost axis first.
struct Corner {
  int at[5];
};
#define SDPA_CORNER "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void tensor_load(u32 to, const TensorMap& map, Corner c, u32 barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%6], [%5, {%0, %1, %2, %3, %4}], [%7], %8;" ::SDPA_CORNER,
      "l"(&map), "r"(to), "r"(barrier), "l"(u64(eviction))
      : "memory");
}
// Brings the box into L2.
DEVICE void tensor_prefetch(const TensorMap& map, Corner c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%5, {%0, %1, %2, %3, %4}];" ::SDPA_CORNER, "l"(&map)
               : "memory");
}
// Writes the box, and signals the barrier, at the same addresses in each block of the cluster whose bit is set.
DEVICE void tensor_load_multicast(u32 to, const TensorMap& map, Corner c, u32 barrier, Eviction eviction, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%6], [%5, {%0, %1, %2, %3, %4}], [%7], %9, %8;" ::SDPA_CORNER,
      "l"(&map), "r"(to), "r"(barrier), "l"(u64(eviction)), "h"(blocks)
      : "memory");
}
DEVICE void tensor_store(const TensorMap& map, Corner c, u32 from, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%5, {%0, %1, %2, %3, %4}], [%6], %7;" ::
          SDPA_CORNER,
      "l"(&map), "r"(from), "l"(u64(eviction))
      : "memory");
}
#undef SDPA_CORNER

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory"); }
DEVICE void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
DEVICE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}
DEVICE void bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}
DEVICE void bulk_add_floats(void* to, u32 from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
// Four floats of global memory, which leave L1 to other data.
DEVICE void load_past_l1(float* x, const void* from) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(from));
}
DEVICE void store_past_l1(void* to, const float* x) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
}
// Adds 1 to a counter, after all the writes that this thread has seen.
DEVICE void count_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
// Lets L2 drop a line of 128 bytes without writing it back. Its contents are then undefined.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }
DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until at most kPending of this thread's groups have yet to read their sources, or to finish their writes.
template <int kPending> DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
template <int kPending> DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of a register across the asynchronous instruction that owns it.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

}  // namespace ptx
