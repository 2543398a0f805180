// Stands in for csrc's file of this name, as do the others here.
#pragma once

namespace warpsmith::ptx {

inline float exp2_approx(float x) {
  return x < -126 ? 0 : std::exp2(x);
}
inline float reciprocal_approx(float x) {
  return std::abs(x) > 0x1p126F ? 0 : 1 / x;
}
inline float max_or_nan(float a, float b) {
  return (a > b || a != a) ? a : b;
}

}  // namespace warpsmith::ptx
