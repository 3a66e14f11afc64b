// How each query's Stats and delta reach a pass that owns the keys, where a query is a column of S and of dP.
//
// The loading warp leaves them in shared memory, beside each streamed tile of Q and of dO. They take one of two forms:
//
// - Floats, which each thread loads for its own columns. Those loads take registers, and up to a seventh of shared
//   memory's bandwidth, which is what limits this kernel. They also wait for as long as a product uses all of it.
// - Addends, which the tensor cores add to S or dP in one more step of its product. That spares the loads, but needs
//   four times the room, and is right only where the subtraction can come first. engines/hopper/backward_config.py
//   chooses.
#pragma once

#include "hopper/backward_work.h"

// The left operand with which addends are added: bf16's 0.5 in every element.
struct Halves {
  u32 words[4] = {0x3f003f00, 0x3f003f00, 0x3f003f00, 0x3f003f00};
};

// One value for each query of a streamed tile. `Region` has as many stages as the ring that it goes with.
template <class Region> class QueryValues {
 public:
  static constexpr bool kAreAddends = Region::kStageBytes == kStream * sizeof(Chunk);
  static constexpr int kPerLane = ceil_div(kStream, kWaveSize);

  template <class Ring>
  DEVICE explicit QueryValues(const Ring& ring) : offset(Region::kOffset + ring.index() * Region::kStageBytes) {}

  // A warp writes them all. `value(i)` belongs to the lane's query among the i-th 32. Addends may carry a mark.
  template <class Value> DEVICE void write(Value value, bool marked = false) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int query = i * kWaveSize + lane_index();
      if (query >= kStream) continue;
      if (kAreAddends) shared_as<Chunk>(offset)[query] = addend(value(i), marked);
      else shared_as<float>(offset)[position(query)] = value(i);
    }
    if (kAreAddends) ptx::fence_async_shared();
  }

  // The last step of the product `d`, if these are addends: adds each query's to its column.
  template <int N> DEVICE void add_to(float (&d)[N], const Halves& halves) const {
    // Rows of 16 bytes, not swizzled. A step is 32 bytes deep and reads each row twice, so the left operand is halves.
    constexpr u64 kEightRowsApart = u64(8 * sizeof(Chunk) >> 4) << 32;
    if (kAreAddends && Features::kFp8) ptx::wgmma_fence();  // only instructions of one shape may follow without it
    if constexpr (kAreAddends)
      ptx::Wgmma<bf16, 2 * N>::template run<false>(d, halves.words,
                                                   kEightRowsApart | (shared_at(offset) & 0x3ffff) >> 4, true);
  }

  // Loads what is left for the thread to subtract.
  DEVICE void read() {
    if (kAreAddends) return;
#pragma unroll
    for (int e = 0; e < kStream / 4; e += 4) {
      Chunk four = shared_as<Chunk>(offset)[e + u32(thread_index()) % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[e + i] = bit_cast<float>(four.word[i]);
    }
  }
  DEVICE float operator[](int e) const { return kAreAddends ? 0.f : values[e]; }

 protected:
  DEVICE bool is_marked() const { return shared_as<Chunk>(offset)->word[3]; }

  int offset;
  float values[kStream / 4];

 private:
  // The order of floats puts the four queries that a thread has in each 16 side by side, for one load.
  static DEVICE int position(int query) { return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2; }

  // Eight bf16 numbers whose sum is exactly x: three hold a third of its bits each. The mark is the sign of a zero.
  static DEVICE Chunk addend(float x, bool marked) {
    constexpr u32 kBf16Bits = 0xffff0000;
    const u32 high = bit_cast<u32>(x) & kBf16Bits;
    const float rest = fabsf(x) < infinity() ? x - bit_cast<float>(high) : 0.f;
    const u32 middle = bit_cast<u32>(rest) & kBf16Bits;
    return {high, middle, bit_cast<u32>(rest - bit_cast<float>(middle)) & kBf16Bits, u32(marked) << 31};
  }
};

// What `to_score_gradients` subtracts from dP.
struct Deltas : QueryValues<Shared::Deltas> {
  using QueryValues::QueryValues;

  DEVICE void write(const float (&deltas)[kPerLane]) const {
    QueryValues::write([&](int i) { return kAreAddends ? -deltas[i] : deltas[i]; });
  }
};

// What `to_probabilities` subtracts from the scores.
class Shifts : public QueryValues<Shared::Shifts> {
 public:
  using QueryValues::QueryValues;

  // An addend joins Q K^T before that is scaled, so it is divided by the scale.
  DEVICE void write(const float (&stats)[kPerLane], float inverse_scale) const {
    if (!kAreAddends) return QueryValues::write([&](int i) { return exponent_shift(stats[i]); });
    bool any_huge = false;
    float addends[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float natural = natural_stats(stats[i]);
      any_huge |= is_huge(natural);
      addends[i] = is_huge(natural) ? 0.f : (natural == -infinity() ? natural : -natural) * inverse_scale;
    }
    QueryValues::write([&](int i) { return addends[i]; }, wave_any(any_huge));
  }

  // Call this before the products for S and dP start. They can hold a load up for hundreds of cycles, so it reads what
  // there are registers for.
  DEVICE void start_reading() {
    if (kAreAddends) marked = is_marked();
    if (kReadsAhead) read();
  }

  // The same across the warp.
  DEVICE bool has_huge_rows() const {
    if (kAreAddends) return marked;
    if (!kReadsAhead) return ::has_huge_rows<kStream>(shared_as<float>(offset));
    int least = 0;  // a huge row's mark is the least of all integers
#pragma unroll
    for (float shift : values) least = lesser(least, bit_cast<int>(shift));
    return wave_any(marks_huge_row(bit_cast<float>(least)));
  }

  // Call this before the values are used.
  DEVICE void finish_reading() {
    if (!kReadsAhead) read();
  }

 private:
  static constexpr bool kReadsAhead =
      !Cfg::kFusedDq && kStream <= 64 && Features::kPlainScores && !(Features::kFp8 || Features::kSparse || kDropout);
  bool marked;
};
