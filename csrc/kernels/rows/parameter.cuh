// What a program reads by position: a norm's weight, say. Every row reads the same, so it comes
// from the caches. Where a row's packs begin at odd positions, it is gathered.
#pragma once

#include "device/pack.cuh"
#include "kernels/rows/rows.h"

namespace warpsmith::rows {

template <class T, int N>
WS_DEVICE void read_adjacent(const T* first, float (&values)[N]) {
  constexpr int kWidth = smaller(N, kVectorWidth<T>);
  if (is_aligned(first, kWidth * sizeof(T))) {
#pragma unroll
    for (int i = 0; i < N; i += kWidth) {
      widen(load_pack<kWidth>(first + i), reinterpret_cast<float (&)[kWidth]>(values[i]));
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(first[i]);
  }
}

// The parameter must be present. T is the rows' type.
template <class T, int N>
WS_DEVICE void read(const Parameter& parameter, int position, float (&values)[N]) {
  if (sizeof(T) == sizeof(float) || parameter.is_float32) {
    read_adjacent(static_cast<const float*>(parameter.data) + position, values);
  } else {
    read_adjacent(static_cast<const T*>(parameter.data) + position, values);
  }
}

template <class T, int N>
WS_DEVICE void read_or(float absent, const Parameter& parameter, int position, float (&values)[N]) {
  if (parameter.data != nullptr) return read<T>(parameter, position, values);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = absent;
}

// A norm's scale: its weight, or ones, and the offset.
template <class T, int N>
WS_DEVICE void read_scale(const Parameter& weight, int position, float (&values)[N]) {
  read_or<T>(1.0F, weight, position, values);
#pragma unroll
  for (float& value : values) value += weight.offset;
}

}  // namespace warpsmith::rows
