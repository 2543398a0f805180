// A block copies its rows of the input to shared memory: normalised, padded with zeros, and in the
// order that the codes want. Every block repeats the norm, which is cheaper than a kernel for it.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/reducers.cuh"
#include "kernels/projection/codes.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// Each row has its own warps, and a thread keeps to the same vectors, so only the norm has a
// barrier.
template <class T, int Bits>
class StagedInput {
 public:
  // `gains` is room for the norm's weight.
  WS_DEVICE StagedInput(const Problem& problem, int first_row, int rows, T* staged, T* gains)
      : problem_(problem), gains_(gains), threads_(blockDim.x / lanes_for(rows)) {
    const int row = threadIdx.x / threads_;
    first_ = row < rows ? threadIdx.x % threads_ * 8 : end();
    source_ = static_cast<const T*>(problem.input) + (first_row + row) * problem.input_pitch;
    target_ = staged + row * problem.staged_pitch();
  }

  // These copies join the next group.
  WS_DEVICE void fetch_gains() const {
    const auto* gains = static_cast<const T*>(problem_.norm_weight);
#pragma unroll 1
    for (int k = threadIdx.x * 8; gains != nullptr && k < problem_.depth; k += blockDim.x * 8)
      ptx::copy_async_zero_filled(gains_ + k, gains + k, kVectorBytes);
  }

  // Makes one group of copies.
  WS_DEVICE void fetch() const {
    if (problem_.input_in_vectors) {
#pragma unroll 1
      for (int k = first_; k < end(); k += stride())
        ptx::copy_async_zero_filled(&at(k), source_ + k, k < problem_.depth ? kVectorBytes : 0);
    } else {
#pragma unroll 1
      for (int k = first_; k < end(); k += stride()) at(k) = gathered(k);
    }
    ptx::commit_copies();
  }

  // Once that group has arrived.
  WS_DEVICE void prepare() const {
    if (problem_.norm_weight != nullptr) return normalise();
    if constexpr (Bits == 4) {
#pragma unroll 2
      for (int k = first_; k < problem_.depth; k += stride())
        at(k) = Codes<T, Bits>::reordered(at(k));
    }
  }

 private:
  WS_DEVICE int end() const { return problem_.steps * step_depth(Bits); }
  WS_DEVICE int stride() const { return threads_ * 8; }
  WS_DEVICE Pack<T>& at(int k) const { return *reinterpret_cast<Pack<T>*>(target_ + k); }

  WS_DEVICE Pack<T> gathered(int k) const {
    T elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) elements[i] = k + i < problem_.depth ? source_[k + i] : T{};
    return Pack<T>::of(elements);
  }

  WS_DEVICE void normalise() const {
    __shared__ float squares[kMostWarps];
    float values[8];
    float sums[2] = {};
#pragma unroll 1
    for (int k = first_; k < problem_.depth; k += stride()) {
      widen(at(k), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(values[i], values[i], sums[i % 2]);
    }
    const int warp = threadIdx.x / kWarpSize;
    const float own = warp_reduce<Sum>(sums[0] + sums[1]);
    if (threadIdx.x % kWarpSize == 0) squares[warp] = own;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kMostWarps; ++other)
      sum += (other ^ warp) * kWarpSize < threads_ ? squares[other] : 0.0F;
    const float inverse = rsqrtf(__fdividef(sum, problem_.depth) + problem_.eps);
#pragma unroll 1
    for (int k = first_; k < problem_.depth; k += stride()) {
      float gains[8];
      widen(load_pack<8>(gains_ + k), gains);
      widen(at(k), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * inverse * gains[i];
      at(k) = Codes<T, Bits>::reordered(narrow<T>(values));
    }
  }

  const Problem& problem_;
  T* gains_;
  int threads_;  // of a row
  int first_;
  const T* source_;
  T* target_;
};

}  // namespace warpsmith::projection
