// A block copies its rows of the input to shared memory: normalised, padded with zeros, and in the
// order that the codes want. Every block repeats the norm, which is cheaper than a kernel for it.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/reducers.cuh"
#include "kernels/projection/formats.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// Each row has its own warps, and a thread keeps to the same vectors, so only the norm has a
// barrier.
template <class T, class Format>
class StagedInput {
 public:
  // `gains` is room for the norm's weight. The skip's rows follow the input's, and then the post
  // norm's weight.
  WS_DEVICE StagedInput(const Problem& problem, int64_t batch_offset, int first_row, int rows,
                        T* staged, T* gains)
      : problem_(problem), gains_(gains), threads_(blockDim.x / lanes_for(rows)) {
    const int row = threadIdx.x / threads_;
    first_ = row < rows ? threadIdx.x % threads_ * N : end();
    row_ = first_row + row;
    source_ = static_cast<const T*>(problem.input) + batch_offset + row_ * problem.input_pitch;
    target_ = staged + row * problem.staged_pitch;
  }

  // These copies join the next group.
  WS_DEVICE void fetch_gains() const {
    fetch_weight(problem_.prologue.norm, gains_);
    fetch_weight(problem_.prologue.post_norm, post_gains());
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
    if (const auto* skip = static_cast<const T*>(problem_.prologue.skip)) {
#pragma unroll 1
      for (int k = first_; k < problem_.depth; k += stride())
        ptx::copy_async_zero_filled(staged_skip() + k, skip + in_sum(k), kVectorBytes);
    }
    ptx::commit_copies();
  }

  // Once that group has arrived.
  WS_DEVICE void prepare() const {
    if constexpr (sizeof(T) == 2) {
      __shared__ float squares[2][kMostWarps];
      if (problem_.prologue.skip != nullptr) add_to_skip(squares[0]);
      if (problem_.prologue.norm.weight != nullptr) return normalise(squares[1]);
    }
    if constexpr (Format::kBits == 4) {
#pragma unroll 2
      for (int k = first_; k < problem_.depth; k += stride()) at(k) = Format::reordered(at(k));
    }
  }

 private:
  static constexpr int N = kVectorWidth<T>;

  WS_DEVICE int end() const { return problem_.steps * step_depth(Format::kBits); }
  WS_DEVICE int stride() const { return threads_ * N; }
  WS_DEVICE Pack<T>& at(int k) const { return *reinterpret_cast<Pack<T>*>(target_ + k); }

  WS_DEVICE int64_t in_sum(int k) const { return int64_t{row_} * problem_.depth + k; }
  WS_DEVICE T* staged_skip() const { return target_ + problem_.block_rows * problem_.staged_pitch; }
  WS_DEVICE T* post_gains() const { return gains_ - problem_.staged_pitch; }

  WS_DEVICE void fetch_weight(const Norm& norm, T* room) const {
    const auto* weight = static_cast<const T*>(norm.weight);
#pragma unroll 1
    for (int k = threadIdx.x * 8; weight != nullptr && k < problem_.depth; k += blockDim.x * 8)
      ptx::copy_async_zero_filled(room + k, weight + k, kVectorBytes);
  }

  WS_DEVICE Pack<T> gathered(int k) const {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = k + i < problem_.depth ? source_[k + i] : T{};
    return Pack<T>::of(elements);
  }

  // One over the row's root mean square. Its barrier also makes the norms' weights visible.
  WS_DEVICE float inverse_rms(float* squares, float eps) const {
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
    return rsqrtf(__fdividef(sum, problem_.depth) + eps);
  }

  // Calls put(k, values) with each of the thread's vectors, normalised.
  template <class Put>
  WS_DEVICE void each_normalised(const Norm& norm, const T* weight, float* squares, Put put) const {
    const float inverse = inverse_rms(squares, norm.eps);
#pragma unroll 1
    for (int k = first_; k < problem_.depth; k += stride()) {
      float gains[8];
      float values[8];
      widen(load_pack<8>(weight + k), gains);
      widen(at(k), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * inverse * (norm.offset + gains[i]);
      put(k, values);
    }
  }

  WS_DEVICE void normalise(float* squares) const {
    each_normalised(problem_.prologue.norm, gains_, squares, [&](int k, float (&values)[8]) {
      at(k) = Format::reordered(narrow<T>(values));
    });
  }

  // Every block makes the sum, and the first of each pass writes it out.
  WS_DEVICE void add_to_skip(float* squares) const {
    const Prologue& prologue = problem_.prologue;
    const bool writes = blockIdx.x % problem_.slices == 0;
    each_normalised(prologue.post_norm, post_gains(), squares, [&](int k, float (&values)[8]) {
      float skipped[8];
      widen(load_pack<8>(staged_skip() + k), skipped);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += skipped[i];
      const Pack<T> sum = narrow<T>(values);
      at(k) = sum;
      if (writes) store_pack(static_cast<T*>(prologue.sum) + in_sum(k), sum);
    });
  }

  const Problem& problem_;
  T* gains_;
  int threads_;  // of a row
  int first_;
  int row_;
  const T* source_;
  T* target_;
};

}  // namespace warpsmith::projection
