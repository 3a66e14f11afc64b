// Divides by a Divisor of engines/divisor.py.
#pragma once

// Gives the quotient of x, which is below 2^31, and leaves the remainder in it.
DEVICE u32 divide(u32& x, const Divisor& by) {
  const u32 quotient = u32(wide_multiply(2 * x, by.multiplier) >> 32) >> by.shift;
  x -= quotient * by.value;
  return quotient;
}

DEVICE u32 quotient(u32 x, const Divisor& by) { return divide(x, by); }
