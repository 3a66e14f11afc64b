// Operations that a whole wave takes part in, and the barriers of blocks and clusters.
#include "machine.h"

namespace emu {

// True for the last lane, at once. The others return false when it has dispersed them.
bool gather(Lane& lane, const char* operation, void* operands) {
  Wave& wave = *lane.wave;
  if (wave.gathered && wave.operation != operation) {
    const int other = __builtin_ctzll(wave.gathered);
    fail("the lanes of a wave diverge: this one is in %s while lane %d is in %s at @%x;", operation, other,
         wave.operation, wave.lanes[other].site);
  }
  lane.awaits = wave.operation = operation;
  lane.operands = operands;
  wave.runnable &= ~lane.bit;
  if ((wave.gathered |= lane.bit) == wave.all) return true;
  suspend(lane);
  return false;
}

void sync_wave() noexcept {
  wave_wide(CALLER(), "a wave-wide synchronisation", nullptr, [](Wave&) {});
}

u32 shuffle(u32 x, int lane) noexcept {
  struct Operands { u32 x; int from; u32 result; } mine{x, lane, 0};
  wave_wide(CALLER(), "a shuffle", &mine, [](Wave& wave) {
    for (int to = 0; to < wave.size; ++to) {
      Operands& operands = operands_of<Operands>(wave, to);
      operands.result = operands_of<Operands>(wave, operands.from & (wave.size - 1)).x;
    }
  });
  return mine.result;
}

u64 ballot(bool p) noexcept {
  u64 mine = p;
  wave_wide(CALLER(), "a ballot", &mine, [](Wave& wave) {
    u64 votes = 0;
    for (int lane = 0; lane < wave.size; ++lane) votes |= operands_of<u64>(wave, lane) << lane;
    for (int lane = 0; lane < wave.size; ++lane) operands_of<u64>(wave, lane) = votes;
  });
  return mine;
}

// Legal in a branch, so it waits only until no lane of the wave can go on.
u32 read_first_lane(u32 x) noexcept {
  Lane& lane = CALLER();
  lane.operands = &x;
  lane.wave->reading_first |= lane.bit;
  lane.wave->runnable &= ~lane.bit;
  suspend(lane);
  return x;
}

void finish_reading_first(Wave& wave) {
  wave.runnable = wave.reading_first;
  while (wave.reading_first) {
    const int first = __builtin_ctzll(wave.reading_first);
    for (int lane = first; lane < wave.size; ++lane)
      if (wave.reading_first >> lane & 1 && wave.lanes[lane].site == wave.lanes[first].site) {
        operands_of<u32>(wave, lane) = operands_of<u32>(wave, first);
        wave.reading_first &= ~wave.lanes[lane].bit;
      }
  }
}

static void open_barrier(Barrier& barrier) {
  for (Wave* wave : barrier.waves) wave->clock.join(barrier.clock);
  barrier.waves.clear();
  barrier.clock = {};
  barrier.arrived = 0;
  ++barrier.generation;
  barrier.sleepers.wake();
}

static void block_barrier(Lane& lane, int id, int threads, bool wait) {
  struct Operands { int id, threads; } mine{id, threads};
  wave_wide(lane, wait ? "a barrier" : "barrier_arrive", &mine, [&](Wave& wave) {
    for (int other = 0; other < wave.size; ++other)
      if (memcmp(&operands_of<Operands>(wave, other), &mine, sizeof mine))
        fail("the lanes of a wave name different barriers");
    if (id < 0 || id > 15) fail("there is no barrier %d: a block has 0 to 15", id);
    if (threads <= 0 || threads % wave.size)
      fail("barrier %d counts %d threads, which are not whole waves", id, threads);
    Barrier& barrier = wave.block->barriers[id];
    if (barrier.arrived && barrier.expected != threads)
      fail("barrier %d counts %d threads here, but %d for those that have arrived", id, threads, barrier.expected);
    barrier.expected = threads;
    wave.release(barrier.clock);
    if (wait) barrier.waves.push_back(&wave);
    const u32 generation = barrier.generation;
    if ((barrier.arrived += wave.size) == threads) open_barrier(barrier);
    sleep_until(lane, barrier.sleepers, "a barrier", [&] { return !wait || barrier.generation != generation; },
                [&] { return text("number %d, which %d of %d threads have reached", id, barrier.arrived, threads); });
  });
}

void sync_block() noexcept { block_barrier(CALLER(), 0, machine->launch.threads, true); }
void named_barrier(int id, int threads, bool wait) noexcept { block_barrier(CALLER(), id, threads, wait); }

// Unlike a block's barriers, this one is defined to wait only for the threads that have not exited.
void cluster_arrive() noexcept {
  Lane& lane = CALLER();
  Cluster& cluster = *lane.wave->block->cluster;
  Barrier& barrier = cluster.barrier;
  if (lane.cluster_arrival) fail("a thread arrives at its cluster's barrier again before it has waited there");
  lane.wave->release(barrier.clock);
  if (barrier.waves.empty() || barrier.waves.back() != lane.wave) barrier.waves.push_back(lane.wave);
  lane.cluster_arrival = barrier.generation;
  if (++barrier.arrived == cluster.live_threads) open_barrier(barrier);
}

void cluster_wait() noexcept {
  Lane& lane = CALLER();
  Cluster& cluster = *lane.wave->block->cluster;
  Barrier& barrier = cluster.barrier;
  if (!lane.cluster_arrival) fail("a thread waits at its cluster's barrier without having arrived there");
  sleep_until(lane, barrier.sleepers, "cluster_wait", [&] { return barrier.generation != *lane.cluster_arrival; },
              [&] { return text("which %d of %d threads have reached", barrier.arrived, cluster.live_threads); });
  lane.cluster_arrival.reset();
}

void leave_cluster(Lane& lane) {
  Cluster& cluster = *lane.wave->block->cluster;
  if (!lane.wave->live) cluster.barrier.clock.join(lane.wave->clock);
  if (lane.cluster_arrival == cluster.barrier.generation) --cluster.barrier.arrived;
  if (--cluster.live_threads == cluster.barrier.arrived) open_barrier(cluster.barrier);
}

// setmaxnreg: a wave grows by taking the registers that others of its block have given up.
void set_registers(int count, bool grow) noexcept {
  Lane& lane = CALLER();
  wave_wide(lane, "setmaxnreg", nullptr, [&](Wave& wave) {
    Block& block = *wave.block;
    const int more = count - wave.registers;
    if (count < 24 || count > 256 || count % 8) fail("setmaxnreg takes a multiple of 8 from 24 to 256, not %d", count);
    if (grow ? more < 0 : more > 0)
      fail("a thread cannot %s from %d registers to %d", grow ? "grow" : "shrink", wave.registers, count);
    sleep_until(
        lane, block.register_sleepers, "grow_registers", [&] { return more <= block.spare_registers; },
        [&] {
          return text("from %d to %d, with %d to spare in the block", wave.registers, count, block.spare_registers);
        });
    block.spare_registers -= more;
    wave.registers = count;
    if (!grow) block.register_sleepers.wake();
  });
}

}  // namespace emu
