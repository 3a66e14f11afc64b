// The emulated chip's state: a launch is clusters of blocks of waves of lanes, and each lane is a fiber.
#pragma once

#include <setjmp.h>

#include <bitset>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "clock.h"
#include "emulate/calls.h"
#include "fiber.h"
#include "launch.h"

namespace emu {

// Odd numbers of pages and of cache lines, so that the lanes' frames spread over the caches' sets.
constexpr size_t kStackBytes = (33 << 12) + 9 * 64;
constexpr u32 kSharedBase = 1024;  // NVIDIA keeps the first kilobyte for itself
constexpr int kRankShift = 24;     // a shared address holds its block's rank in the cluster from this bit up

struct Lane;
struct Wave;
struct Block;
struct Cluster;
struct Machine;

using Site = u32;  // a call in the kernel, as an offset into its image

// The lanes that sleep until something changes.
struct Sleepers {
  std::vector<Lane*> lanes;
  void wake();
};

// ---- Shared memory's history

enum class Use : u8 { kNone, kRead, kAsyncRead, kAtomic, kWrite, kAsyncWrite };

struct Access {
  u32 epoch;
  Actor actor;
  Use use;
  Site site;
};

// Some of the accesses to 16 aligned bytes that a later one might race with.
struct alignas(64) History {
  static constexpr int kSlots = 4;
  u32 epoch[kSlots];
  Site site[kSlots];
  Actor actor[kSlots];
  u16 bytes[kSlots];  // a bit for each
  Use use[kSlots];
  u8 next_victim;
};

// ---- Asynchronous work

// Operations that one thread has started, and the groups that it has closed them in.
template <class Operation> struct Groups {
  std::deque<Operation> operations;  // each has a `group`
  u32 open = 1;                      // the group that new operations join

  // The last group that must be complete if at most `pending` are not.
  u32 last_due(int pending) const { return std::max<i64>(0, i64(open) - 1 - pending); }
};

struct SmallCopy {
  u32 group;
  char* to;
  Chunk data;
};

// Contiguous global bytes, and their offset in a box that is laid out with no swizzle.
struct Run {
  char* global;
  int offset, bytes;
};

struct BulkStore {
  u32 group, offset;
  int bytes, swizzle_bytes;
  bool add_floats;
  std::vector<Run> runs;
  std::vector<char> data = {};  // empty until it has been read
};

struct BulkStores : Groups<BulkStore> {
  std::optional<Actor> actor;  // group n is its epoch n
};

struct Mbarrier {
  u32 offset;
  Actor actor;  // of the copies that signal it: those of phase p are its epoch p + 1
  int count = 0, pending = 0, pending_bytes = 0;
  u32 phase = 0;
  Clock arrived = {}, completed = {};
  Sleepers sleepers = {};
};

struct BulkLoad {
  Mbarrier* barrier;
  std::function<void()> land;
};

struct Product {
  WgmmaKind kind;
  u64 a, b;
  bool a_in_registers, accumulate, late;
  Site site;
  Clock clock = {};  // what all the waves knew when they issued it
  int waves = 0;
  float* d[128] = {};
  u32 a_registers[128][4] = {};
};

struct Warpgroup {
  Actor actor;  // product n, from 1, is its epoch n
  u32 done = 0;
  std::deque<Product> queue = {};
  Sleepers sleepers = {};
};

// Registers that a wgmma owns until its group has been waited for, as offsets into each lane's stack.
struct Owned {
  u32 begin, end, product;
  bool accumulator;
  Site site;
};

// ---- Lanes, waves, blocks

struct Lane {
  char* stack;
  Wave* wave;
  u64 bit;
  Site site = 0;       // of its latest call
  void* operands;      // of the wave-wide operation that it is in
  const char* awaits;  // what it last slept for
  const std::function<std::string()>* detail = nullptr;
  Fiber fiber;
  int thread;
  char* shared;
  u32 polls = 0;
  std::optional<u32> cluster_arrival;  // the generation of the cluster's barrier that it has yet to wait for
  bool previous_kernel_done = false;
  std::unique_ptr<Groups<SmallCopy>> small_copies;
  std::unique_ptr<BulkStores> bulk_stores;
};

struct Wave {
  Block* block;
  Lane* lanes;
  int index, size;
  u64 all, live, runnable, gathered = 0, reading_first = 0;  // sets of lanes
  bool descending = false;
  u64 priority;
  const char* operation = nullptr;  // that the gathered lanes are in
  Actor actor;
  std::optional<Actor> copy_actor;
  std::optional<Actor> init_actor;  // its mbarrier_init n, from 1, is this actor's epoch n
  Clock clock;
  Clock fenced_inits;  // all that a relaxed arrival at the cluster's barrier publishes
  int registers;
  const Mbarrier* passed = nullptr;  // the last that one of its lanes waited on, and the phase that it was then in
  u32 passed_phase = 0;

  u32 owned_begin = 0, owned_bytes = 0;  // spans all of `owned`
  std::vector<Owned> owned;
  u32 products = 0, committed = 0, awaited = 0;  // counts of wgmma
  std::deque<u32> product_groups;
  bool registers_fenced = false;

  u32 epoch() const { return clock.over(actor); }
  void tick() { clock.learn(actor, epoch() + 1); }
  // What it has done so far comes before whatever follows a join with `to`.
  void release(Clock& to) {
    to.join(clock);
    tick();
  }
};

struct Barrier {
  int arrived = 0, expected = 0;  // threads
  u32 generation = 0;
  Clock clock;
  Sleepers sleepers;
  std::vector<Wave*> waves;  // that wait
};

// The address space of one resident block.
struct Seat {
  static constexpr size_t kMargin = 8 << 20;  // around shared memory, so that an access that misses it is named as such
  static constexpr size_t kBytes = 2 * kMargin + 1024 * kStackBytes;
  char* begin;
  char* shared() const { return begin + kMargin; }
  char* stack(int thread) const { return begin + 2 * kMargin + thread * kStackBytes; }
  History* history() const { return reinterpret_cast<History*>(begin); }
};

struct Block {
  Cluster* cluster;
  int index, rank, live_waves;
  Seat seat;
  std::vector<Lane> lanes;
  std::vector<Wave> waves;
  Barrier barriers[16];
  std::map<u32, Mbarrier> mbarriers;
  std::map<int, Warpgroup> warpgroups;
  int spare_registers = 0, incoming_loads = 0;
  Sleepers register_sleepers;
  std::map<Actor, Access> visits;  // the latest accesses by copies and other blocks, which it must outlive
  bool previous_kernel_done = false;
  bool lets_next_pass = false;  // a thread allowed the next kernel without having waited for the previous one
};

struct Cluster {
  std::deque<Block> blocks;
  std::vector<std::string> actors;  // their names
  Barrier barrier;
  Clock published;  // by the arrivals that last opened the barrier
  int live_threads;

  Actor add_actor(std::string name) {
    actors.push_back(std::move(name));
    return Actor(actors.size() - 1);
  }
};

using ByteSet = std::map<u64, std::bitset<4096>>;  // by page

struct Span {
  u64 begin, end;
  const char* name;
  bool writable;
};

struct Machine {
  const Job& job;
  const Launch& launch;
  const ByteSet* earlier_writes;  // of the launches that this one may overlap
  ByteSet* writes;                // kept if the next launch may overlap this one
  bool waited = false;            // it cannot end before the previous launch
  bool shields_next = false;      // the next launch cannot start before the previous one ends
  const char* image = nullptr;
  std::vector<Span> spans = {};  // sorted
  std::vector<Seat> seats = {}, free_seats = {};
  std::list<Cluster> clusters = {};
  int next_block = 0;

  Fiber scheduler = {};
  u64 random_state = 0;
  u32 accesses = 0;
  bool reschedule = false;
  Sleepers pollers = {};
  int idle_rounds = 0;  // of polling, since anything changed
  double deadline = 0;
  std::vector<BulkLoad> late_loads = {};
  std::vector<BulkStore> late_stores = {};
  std::vector<float> scratch = std::vector<float>(16 << 10);  // for wgmma, whose matrices would not fit on a stack

  sigjmp_buf escape = {};
  std::string error = {};

  bool in_params(const void* at, size_t bytes) const {
    const u64 offset = reinterpret_cast<u64>(at) - reinterpret_cast<u64>(launch.params), size = launch.params_bytes;
    return offset < size && bytes <= size - offset;
  }
  u64 random();
  // Whether an asynchronous operation takes effect as late as is legal, rather than at once.
  bool late() { return job.seed % 3 == 0 ? random() & 1 : job.seed % 3 == 2; }
};

#ifdef __GLIBC__
#define SDPA_THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
#else
#define SDPA_THREAD_LOCAL __thread
#endif
static SDPA_THREAD_LOCAL Machine* machine;
static SDPA_THREAD_LOCAL Lane* running;  // null while the scheduler runs

// Every call from a kernel begins with this, which notes its site and gives its lane.
#define CALLER() emu::note_site(__builtin_return_address(0))
inline Lane& note_site(void* return_address) {
  running->site = Site(static_cast<char*>(return_address) - 1 - machine->image);
  return *running;
}

// report.cpp
__attribute__((format(printf, 1, 2))) std::string text(const char* format, ...);
[[noreturn]] __attribute__((format(printf, 1, 2), cold)) void fail(const char* format, ...);
[[noreturn]] void fail_stuck(const char* why);
[[noreturn]] void fail_deserted(Wave& wave);

// scheduler.cpp
void schedule();
void suspend(Lane& lane);
void disperse(Lane& lane);
void give_way(Lane& lane);
void check_deadline();

template <class Ready, class Detail>
void sleep_until(Lane& lane, Sleepers& sleepers, const char* what, Ready ready, Detail detail) {
  if (ready()) return;
  const std::function<std::string()> described = std::ref(detail);
  lane.awaits = what;
  lane.detail = &described;
  do {
    sleepers.lanes.push_back(&lane);
    lane.wave->runnable &= ~lane.bit;
    suspend(lane);
  } while (!ready());
  lane.detail = nullptr;
}

// waves.cpp
bool gather(Lane& lane, const char* operation, void* operands);
void finish_reading_first(Wave& wave);

// The last lane of the wave to call this runs `execute`, for all of them. Operations differ by the address of their
// name.
template <class Execute> void wave_wide(Lane& lane, const char* operation, void* operands, Execute execute) {
  if (gather(lane, operation, operands)) {
    execute(*lane.wave);
    disperse(lane);
  }
}
template <class Operands> Operands& operands_of(const Wave& wave, int lane) {
  return *static_cast<Operands*>(wave.lanes[lane].operands);
}

// barriers.cpp
void leave_cluster(Lane& lane);

// memory.cpp
void check_global(const void* at, size_t bytes, bool write);
void check_shared(i64 offset, size_t bytes, int alignment, const char* what);
void check_access(Lane& lane, const void* at, size_t bytes, Use use);
u32 shared_offset(const Block& block, u32 address, size_t bytes, int alignment, const char* what);

// races.cpp
void check_order(const Block& block, u32 offset, size_t bytes, const Access& access, const Clock& clock,
                 bool record = true);
inline void touch_shared(const Lane& lane, u32 offset, size_t bytes, Use use) {
  const Wave& wave = *lane.wave;
  check_order(*wave.block, offset, bytes, {wave.epoch(), wave.actor, use, lane.site}, wave.clock);
}

// mbarrier.cpp
Mbarrier& find_mbarrier(Lane& lane, u32 address, int rank);
void complete_bytes(Mbarrier& barrier, int bytes);

// copy_engine.cpp
void finish_store(BulkStore& store);
void check_copies_at_exit(Block& block, const Clock& known);

// wgmma.cpp
void check_owned(const Lane& lane, u32 offset, size_t bytes, bool write);

// The 16-byte chunks of each 128 bytes are permuted by the address bits above them.
inline u32 swizzle(u32 address, int swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

}  // namespace emu
