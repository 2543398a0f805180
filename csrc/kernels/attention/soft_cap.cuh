// Soft-capped scores: s becomes cap tanh(s / cap), so that no score can grow without bound.
#pragma once

#include <type_traits>

#include "device/fragment.cuh"
#include "device/ptx/special.cuh"
#include "kernels/attention/problem.h"

namespace warpsmith::attention {

// As exact as weights of type T can show.
template <class T>
WS_DEVICE float tanh_for(float x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return ptx::tanh_approx(x);
  } else if constexpr (std::is_same_v<T, Half>) {
    // Near 0 the formula would cancel, and a large cap would magnify that.
    const float far = fmaf(-2.0F, ptx::reciprocal_approx(1 + ptx::exp2_approx(2 * kLog2E * x)), 1);
    return fabsf(x) < 0x1p-6F ? x * fmaf(x * x, -1.0F / 3, 1) : far;
  } else {
    return tanhf(x);
  }
}

// A cap of 0 is none.
template <class T, int Count>
WS_DEVICE void cap_scores(float (&scores)[Count], float cap) {
  if (cap == 0) return;
  const float inverse = ptx::reciprocal_approx(cap);
#pragma unroll
  for (float& score : scores) score = cap * tanh_for<T>(score * inverse);
}

// The same, and the derivative of each.
template <class T, int Count>
WS_DEVICE void cap_with_slopes(float (&scores)[Count], float (&slopes)[Count], float cap) {
#pragma unroll
  for (float& slope : slopes) slope = 1;
  if (cap == 0) return;
  const float inverse = ptx::reciprocal_approx(cap);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float share = tanh_for<T>(scores[i] * inverse);
    scores[i] = cap * share;
    slopes[i] = fmaxf(fmaf(-share, share, 1), 0);
  }
}

template <class T, int Count>
WS_DEVICE void scale_by_cap_slopes(float (&values)[Count], const float (&scores)[Count],
                                   float cap) {
  const float inverse = ptx::reciprocal_approx(cap);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float share = tanh_for<T>(scores[i] * inverse);
    values[i] *= fmaf(-share, share, 1);
  }
}

}  // namespace warpsmith::attention
