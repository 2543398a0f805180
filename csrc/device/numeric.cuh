// Storage types and the float32 arithmetic behind them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"
#include "device/ptx/special.cuh"

namespace warpsmith {

using Half = __half;
using BFloat16 = __nv_bfloat16;

template <class T>
inline constexpr DType kDTypeOf = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<Half> = DType::kFloat16;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLowestFloat = -3.4028234663852886e38F;

WS_DEVICE float minus_infinity() {
  return __uint_as_float(0xff800000U);
}

WS_DEVICE float not_a_number() {
  return __uint_as_float(0x7fffffffU);
}

WS_DEVICE float to_float(float x) {
  return x;
}
WS_DEVICE float to_float(Half x) {
  return __half2float(x);
}
WS_DEVICE float to_float(BFloat16 x) {
  return __bfloat162float(x);
}

// Rounds to nearest, ties to even. PyTorch extensions are built without the 16-bit types' casts.
template <class T>
WS_DEVICE T from_float(float x) {
  if constexpr (kDTypeOf<T> == DType::kFloat16) {
    return __float2half(x);
  } else if constexpr (kDTypeOf<T> == DType::kBFloat16) {
    return __float2bfloat16(x);
  } else {
    return T(x);
  }
}

// For a load or a store so rare that its dtype is not worth a template argument.
WS_DEVICE float load_as(DType dtype, const void* data, int64_t offset) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (dtype == DType::kFloat16) return to_float(static_cast<const Half*>(data)[offset]);
  return to_float(static_cast<const BFloat16*>(data)[offset]);
}

// The same with no branch, so that a thread's loads are all in flight together.
WS_DEVICE float load_unbranched(DType dtype, const void* data, int64_t offset) {
  const int is_wide = dtype == DType::kFloat32;
  const uint16_t* halves = static_cast<const uint16_t*>(data) + (offset << is_wide);
  const uint32_t low = halves[0];
  const uint32_t high = halves[is_wide];
  const float as_half = to_float(__ushort_as_half(low));
  return dtype == DType::kFloat16 ? as_half : __uint_as_float(high << 16 | (is_wide ? low : 0));
}

WS_DEVICE void store_as(DType dtype, void* data, int64_t offset, float x) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[offset] = x;
  } else if (dtype == DType::kFloat16) {
    static_cast<Half*>(data)[offset] = from_float<Half>(x);
  } else {
    static_cast<BFloat16*>(data)[offset] = from_float<BFloat16>(x);
  }
}

// Functions as exact as a result of type T can show. A 16-bit stream brings twice the elements a
// second, and the library's expf and division would then be slower than memory.
template <class T>
struct MathFor {
  static constexpr bool kFull = sizeof(T) >= 4;

  static WS_DEVICE float exp(float x) { return kFull ? expf(x) : ptx::exp2_approx(x * kLog2E); }
  static WS_DEVICE float divide(float a, float b) {
    return kFull ? a / b : a * ptx::reciprocal_approx(b);
  }
};

}  // namespace warpsmith
