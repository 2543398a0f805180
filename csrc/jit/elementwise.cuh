// The kernel of jit.elementwise, less what jit/_codegen.py writes for each expression.
//
// As in kernels/elementwise/vectorized.cu, a thread owns one 16-byte vector of the outputs, and
// memory bandwidth bounds it. Each kernel is compiled for its inputs' types and layouts, so an
// input that lies like the output costs no index arithmetic.
#pragma once

#include "core/indexer.h"
#include "device/activations.cuh"
#include "device/grid.cuh"
#include "device/pack.cuh"

namespace warpsmith::jit {

template <class Result>
WS_DEVICE float sigmoid(float x) {
  return MathFor<Result>::divide(1.0F, 1.0F + MathFor<Result>::exp(-x));
}

WS_DEVICE float min_or_nan(float a, float b) {
  return -ptx::max_or_nan(-a, -b);
}

// Python's %, whose result has the divisor's sign.
WS_DEVICE float floor_remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's //. floorf(a / b) would be one too high where the quotient rounds up to a whole number.
WS_DEVICE float floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float rest = fmodf(a, b);
  const float quotient = (a - rest) / b - float(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysignf(0, a / b);
  const float whole = floorf(quotient);
  return whole + float(quotient - whole > 0.5F);
}

// The inputs. Each reads the N values from a position on; jit/_layouts.py chooses among them.

struct Number {
  float value;

  template <int N, class Position>
  WS_DEVICE void read(Position, float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
  }
};

// Lies like the output.
template <class T>
struct Dense {
  const T* data;

  template <int N, class Position>
  WS_DEVICE void read(Position first, float (&values)[N]) const {
    widen(load_pack<N>(data + first), values);
  }
};

// Any other. N neighbours lie as `Fit` says.
template <class T, VectorFit Fit>
struct Indexed {
  const T* data;
  Indexer index;

  template <int N, class Position>
  WS_DEVICE void read(Position first, float (&values)[N]) const {
    if constexpr (Fit == VectorFit::kAligned) {
      widen(load_pack<N>(data + index.at(first)), values);
    } else if constexpr (Fit == VectorFit::kRepeated) {
      Number{to_float(data[index.at(first)])}.read(first, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = to_float(data[index.at(first + i)]);
    }
  }
};

template <class T, int N>
WS_DEVICE void write(T* output, const float (&values)[N]) {
  // A float32 gradient of 16-bit inputs takes two stores.
  constexpr int kWidth = N < kVectorWidth<T> ? N : kVectorWidth<T>;
#pragma unroll
  for (int first = 0; first < N; first += kWidth) {
    float part[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) part[i] = values[first + i];
    store_pack(output + first, narrow<T>(part));
  }
}

// Calls `whole` on this thread's vector or, if the tensor ends in it, `single` on each element.
template <int N, class Position, class Whole, class Single>
WS_DEVICE void for_own_vector(int64_t count, Whole whole, Single single) {
  const int64_t first = thread_in_grid() * N;
  if (first + N <= count) return whole(static_cast<Position>(first));
#pragma unroll 1
  for (int64_t rest = first; rest < count; ++rest) single(static_cast<Position>(rest));
}

}  // namespace warpsmith::jit
