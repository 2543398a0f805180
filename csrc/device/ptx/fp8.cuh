// Conversions between floats and e4m3, the fp8 format whose largest number is 448.
#pragma once

#include "device/pack.cuh"

namespace warpsmith::ptx {

// In the low byte. Numbers past the range saturate, and NaN stays NaN.
WS_DEVICE uint32_t round_to_e4m3(float value) {
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80U;
  if (isnan(value)) return 0x7fU;
  // Scaled so, its exponent and upper fraction are e4m3's, subnormal numbers included. The sum
  // before it rounds to the last of those bits.
  const float size = fminf(fabsf(value), 448.0F);
  const float magic =
      __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-6F)) & 0x7f800000U) * 0x1p20F;
  return sign | __float_as_uint(__fsub_rn(__fadd_rn(size, magic), magic) * 0x1p-120F) >> 20;
}

// Two of them in the low 16 bits. Ada and later have an instruction for it.
WS_DEVICE uint32_t round_to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return round_to_e4m3(low) | round_to_e4m3(high) << 8;
#endif
}

// The codes in bytes 1 and 3, as two numbers of type T. Their fields are moved to where T has them,
// and a product corrects the exponent's bias. NaN becomes 480.
template <class T>
WS_DEVICE uint32_t widen_e4m3(uint32_t bytes) {
  constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  using Pair = decltype(detail::round_pair(0, 0, T{}));
  uint32_t words[] = {(bytes & 0x80008000U) | (bytes & 0x7f007f00U) >> (kIsHalf ? 1 : 4),
                      kIsHalf ? 0x5c005c00U : 0x7b807b80U};
  Pair pairs[2];
  memcpy(pairs, words, sizeof(pairs));
  pairs[0] = __hmul2(pairs[0], pairs[1]);
  memcpy(words, pairs, sizeof(Pair));
  return words[0];
}

// The code in the low byte, which is not NaN.
WS_DEVICE float widen_e4m3(uint32_t code) {
  return __uint_as_float((code & 0x80U) << 24 | (code & 0x7fU) << 20) * 0x1p120F;
}

}  // namespace warpsmith::ptx
