// Stochastic rounding, and moments in 8 bits. A number is rounded up with a probability equal to
// its distance from the step below, so that on average even the smallest change is kept.
#pragma once

#include "device/pack.cuh"
#include "device/reducers.cuh"

namespace warpsmith::adamw {

// Every bit of the result depends on every bit of x.
WS_DEVICE uint32_t mixed(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352dU;
  x = (x ^ x >> 15) * 0x846ca68bU;
  return x ^ x >> 16;
}

// One hash serves an element's three roundings, each as a fraction of 16 bits.
struct Noise {
  uint32_t bits;

  WS_DEVICE uint32_t of_weight() const { return bits & 0xffff; }
  WS_DEVICE uint32_t of_first() const { return (bits >> 8 & 0xff00) | 0x80; }
  WS_DEVICE uint32_t of_second() const { return (bits >> 16 & 0xff00) | 0x80; }
};

// The noise carries into the upper half of the float, or does not.
WS_DEVICE float rounded_to_bfloat16(float x, uint32_t noise) {
  return x == x ? __uint_as_float((__float_as_uint(x) + noise) & 0xffff0000U) : x;
}

// One of the two whole numbers whose squares lie around x.
WS_DEVICE float rounded_root(float x, uint32_t noise, float most) {
  const float below = floorf(ptx::sqrt_approx(x));
  const float threshold = static_cast<float>(noise) * 0x1p-16F * fmaf(below, 2, 1);
  return fminf(below + (fmaf(-below, below, x) > threshold ? 1.0F : 0.0F), most);
}

// The largest magnitude among a warp's values. One that has all but underflowed counts as 0.
template <int Parts, int N>
WS_DEVICE float scale_of(const float (&values)[Parts][N]) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < Parts * N; ++i) largest = fmaxf(largest, fabsf(values[i / N][i % N]));
  largest = warp_reduce<Max>(largest);
  return largest < 1e-30F ? 0 : largest;
}

struct FirstCodes {
  static constexpr float kMost = 127;

  static WS_DEVICE float value(uint32_t byte, float scale) {
    const auto code = static_cast<float>(static_cast<int8_t>(byte));
    return code * fabsf(code) * (scale * (1 / (kMost * kMost)));
  }
  static WS_DEVICE float factor(float scale) { return scale == 0 ? 0 : kMost * kMost / scale; }
  static WS_DEVICE uint32_t code(float x, float factor, uint32_t noise) {
    return __float2int_rn(copysignf(rounded_root(fabsf(x) * factor, noise, kMost), x)) & 0xff;
  }
};

struct SecondCodes {
  static constexpr float kMost = 255;

  static WS_DEVICE float value(uint32_t byte, float scale) {
    const float root = static_cast<float>(byte * byte) * (1 / (kMost * kMost));
    return root * root * scale;
  }
  static WS_DEVICE float factor(float scale) {
    return scale == 0 ? 0 : kMost * kMost / sqrtf(scale);
  }
  // The update is divided by this moment's root, so it must not fall to 0.
  static WS_DEVICE uint32_t code(float x, float factor, uint32_t noise) {
    const float scaled = ptx::sqrt_approx(x) * factor;
    return __float2int_rn(rounded_root(scaled > 0 ? fmaxf(scaled, 1) : 0, noise, kMost));
  }
};

}  // namespace warpsmith::adamw
