// A block copies its rows of the input to shared memory: normalised, padded with zeros, and in the
// order that the codes want. Every block repeats the norm, which is cheaper than a kernel for it.
#pragma once

#include "device/reducers.cuh"
#include "kernels/projection/codes.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

template <class T>
WS_DEVICE Pack<T> input_vector(const Problem& problem, const T* row, int k) {
  if (problem.input_in_vectors) return k < problem.depth ? load_pack<8>(row + k) : Pack<T>{};
  T elements[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) elements[i] = k + i < problem.depth ? row[k + i] : T{};
  return Pack<T>::of(elements);
}

template <class T, int Bits>
WS_DEVICE void stage_input(const Problem& problem, int first_row, int rows, T* staged) {
  constexpr int kBatch = 4;
  __shared__ float squares[kMostBlockRows][kMostWarps];
  const int pitch = problem.staged_pitch();
  const int end = problem.steps * step_depth(Bits);
  const int first = threadIdx.x * 8;
  const int stride = blockDim.x * 8;
  const auto* gains = static_cast<const T*>(problem.norm_weight);
  const auto at = [&](int row, int k) -> Pack<T>& {
    return *reinterpret_cast<Pack<T>*>(staged + row * pitch + k);
  };
  Pack<T> gain{};
  if (gains != nullptr && first < problem.depth) gain = load_pack<8>(gains + first);

  // A batch of loads may span rows, since each takes a whole trip to L2.
  const T* input = static_cast<const T*>(problem.input) + first_row * problem.input_pitch;
  for (int row = first < end ? 0 : rows, k = first; row < rows;) {
    Pack<T> vectors[kBatch];
    int places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      places[i] = row < rows ? row * pitch + k : -1;
      if (row < rows) vectors[i] = input_vector(problem, input + row * problem.input_pitch, k);
      row += k + stride >= end ? 1 : 0;
      k = k + stride >= end ? first : k + stride;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (places[i] >= 0)
        at(0, places[i]) = gains != nullptr ? vectors[i] : Codes<T, Bits>::reordered(vectors[i]);
    }
  }

  if (gains != nullptr) {
    float values[8];
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
      for (int k = first; k < problem.depth; k += stride) {
        widen(at(row, k), values);
#pragma unroll
        for (const float value : values) sum = fmaf(value, value, sum);
      }
      sum = warp_reduce<Sum>(sum);
      if (threadIdx.x % kWarpSize == 0) squares[row][threadIdx.x / kWarpSize] = sum;
    }
    __syncthreads();
    for (int k = first; k < problem.depth; k += stride) {
      float factors[8];
      widen(gain, factors);
      if (k + stride < problem.depth) gain = load_pack<8>(gains + k + stride);
      for (int row = 0; row < rows; ++row) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < kMostWarps; ++warp)
          sum += warp < blockDim.x / kWarpSize ? squares[row][warp] : 0.0F;
        const float inverse = rsqrtf(__fdividef(sum, problem.depth) + problem.eps);
        widen(at(row, k), values);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = values[i] * inverse * factors[i];
        at(row, k) = Codes<T, Bits>::reordered(narrow<T>(values));
      }
    }
  }
  __syncthreads();
}

}  // namespace warpsmith::projection
