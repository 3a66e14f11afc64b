// Conversions, as the chips' instructions make them: 16-bit formats overflow to infinity, and 8-bit ones saturate.
#include "numbers.h"

namespace emu {

float widen(Format format, u32 bits) noexcept { return widen_bits(format, bits); }

u32 narrow(Format format, float x) noexcept {
  switch (format) {
    case Format::kF16: return narrow_rounded<5, 10>(x, 0x7c00);
    case Format::kBf16: return narrow_rounded<8, 7>(x, 0x7f80);
    case Format::kE4m3: return narrow_rounded<4, 3>(x, 0x7e);
    case Format::kE5m2: return narrow_rounded<5, 2>(x, 0x7b);
    default: return __builtin_bit_cast(u32, x);
  }
}

}  // namespace emu
