// One-instruction maths. An SM's special function units give 16 results a clock, against 128 for a
// multiply-add, so a streaming kernel on 16-bit data can afford about two of them an element.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// Within 2 ulps; results below 2^-126 become 0.
WS_DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 1 ulp; results below 2^-126 become 0.
WS_DEVICE float reciprocal_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 1 ulp.
WS_DEVICE float sqrt_approx(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 2^-11 of the result.
WS_DEVICE float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// NaN if either is, where fmaxf would drop it.
WS_DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
#else
  return (a > b || a != a) ? a : b;
#endif
}

}  // namespace warpsmith::ptx
