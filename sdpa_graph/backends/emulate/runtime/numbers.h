// The narrow float formats, and dense products.
#pragma once

#include <cmath>
#include <cstring>
#ifdef __F16C__
#include <immintrin.h>
#endif

#include "emulate/calls.h"

namespace emu {

constexpr int bytes_of(Format format) { return format == Format::kF32 ? 4 : format <= Format::kBf16 ? 2 : 1; }

// From a format with a sign, kExponent and kMantissa bits, for finite values.
template <int kExponent, int kMantissa> float widen_finite(u32 bits) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  const u32 magnitude = bits & ((1 << (kExponent + kMantissa)) - 1);
  const float x = magnitude >> kMantissa
                      ? __builtin_bit_cast(float, (magnitude << (23 - kMantissa)) + ((127 - kBias) << 23))
                      : magnitude * (1.f / (1 << (kBias - 1 + kMantissa)));
  return bits == magnitude ? x : -x;
}

// Rounds to the nearest, ties to even. A magnitude that rounds above `largest` becomes that.
template <int kExponent, int kMantissa> u32 narrow_rounded(float x, u32 largest) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1, kDropped = 23 - kMantissa;
  constexpr u32 kSign = 1 << (kExponent + kMantissa);
  const u32 bits = __builtin_bit_cast(u32, x), magnitude = bits & 0x7fffffff;
  if (x != x) return kSign - 1;
  u32 result =
      (magnitude - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  if constexpr (kExponent < 8)
    if (magnitude < (128 - kBias) << 23) result = u32(rintf(fabsf(x) * (1 << (kBias - 1 + kMantissa))));
  return (bits >> 31) * kSign | (result < largest ? result : largest);
}

inline float widen_half(u32 bits) {
  if ((bits & 0x7c00) != 0x7c00) return widen_finite<5, 10>(bits);
  return bits & 0x3ff ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

inline float widen_bits(Format format, u32 bits) {
  switch (format) {
    case Format::kF16: return widen_half(bits);
    case Format::kBf16: return __builtin_bit_cast(float, bits << 16);
    case Format::kE4m3: return (bits & 0x7f) == 0x7f ? NAN : widen_finite<4, 3>(bits);
    case Format::kE5m2: return widen_half(bits << 8);
    default: return __builtin_bit_cast(float, bits);
  }
}

// From a narrow format. `count` is a multiple of 8.
inline void widen_all(Format format, const void* __restrict from, float* __restrict to, int count) {
  const u16* halves = static_cast<const u16*>(from);
  if (format == Format::kBf16) {
    for (int i = 0; i < count; ++i) to[i] = widen_bits(Format::kBf16, halves[i]);
  } else if (format == Format::kF16) {
#ifdef __F16C__
    for (int i = 0; i < count; i += 8)
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(halves + i))));
#else
    for (int i = 0; i < count; ++i) to[i] = widen_half(halves[i]);
#endif
  } else {
    for (int i = 0; i < count; ++i) to[i] = widen_bits(format, static_cast<const u8*>(from)[i]);
  }
}

#if defined(__AVX512F__)
constexpr int kVectorFloats = 16;
#elif defined(__AVX__)
constexpr int kVectorFloats = 8;
#else
constexpr int kVectorFloats = 4;
#endif

// c = a * b, for 8 rows and kColumns columns. a(i, k) is an element; b and c are row-major, with rows `pitch` apart.
template <int kColumns, class A> void multiply_rows(A a, const float* b, float* c, int depth, int pitch) {
  constexpr int kWidth = kColumns < kVectorFloats ? kColumns : kVectorFloats;
  typedef float Vector __attribute__((vector_size(4 * kWidth), aligned(4)));
  for (int j = 0; j < kColumns; j += kWidth) {
    Vector sum[8] = {};
    for (int k = 0; k < depth; ++k) {
      const Vector row = *reinterpret_cast<const Vector*>(b + k * pitch + j);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) sum[i] += a(i, k) * row;
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) *reinterpret_cast<Vector*>(c + i * pitch + j) = sum[i];
  }
}

}  // namespace emu
