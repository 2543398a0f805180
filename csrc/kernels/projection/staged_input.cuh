// A block copies its rows of the input to shared memory: normalised and padded with zeros.
// Every block repeats the norm, which is cheaper than a kernel for it.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/pinned.cuh"
#include "device/reducers.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// Each row has its own warps, and a thread keeps to the same vectors, so only the norm has a
// barrier. The whole GPU waits for this work, so the constructor finds every address beforehand.
template <class T, int Bits>
class StagedInput {
 public:
  // `gains` is room for the norm's weight. The skip's rows follow the input's, and then the post
  // norm's weight. Every block makes the sum with the skip, and one writes it out.
  WS_DEVICE StagedInput(const Problem& problem, int64_t batch_offset, int first_row, int rows,
                        bool writes_sum, T* staged, T* gains)
      : problem_(problem), all_gains_(gains) {
    __shared__ __align__(kVectorBytes) float squares[kMostBlockRows][2 * kMostWarps];
    const int threads = blockDim.x >> (32 - __clz(rows - 1));
    const int row = threadIdx.x >> (__ffs(threads) - 1);
    const int first = (threadIdx.x & (threads - 1)) * N;
    const T* input = static_cast<const T*>(problem.input) + batch_offset;
    const int64_t in_sum = int64_t{first_row + row} * problem.depth + first;
    stride_ = ptx::pinned(threads * N);
    left_ = ptx::pinned(row < rows ? problem.depth - first : 0);
    source_ = ptx::pinned_global(input + (first_row + row) * problem.input_pitch + first);
    own_ = ptx::pinned_shared(staged + row * problem.staged_pitch + first);
    if (row < rows) {
      const int end = problem.steps * step_depth(Bits) - first;
#pragma unroll 1
      for (int k = round_up(problem.depth, N); k < end; k += stride_) at(k) = {};
    }
    if constexpr (sizeof(T) == 2) {
      if (problem.prologue.skip != nullptr) {
        skip_ = ptx::pinned_global(static_cast<const T*>(problem.prologue.skip) + in_sum);
        sum_ = ptx::pinned_global(static_cast<T*>(problem.prologue.sum) + in_sum);
        summed_ = ptx::pinned(writes_sum ? left_ : 0);
      }
      gains_ = ptx::pinned_shared(gains + first);
      squares_ = ptx::pinned_shared(squares[row]);
      const int warps = threads / kWarpSize;
      const int lane = threadIdx.x % kWarpSize;
      const bool is_own =
          lane < kMostWarps && ((lane ^ threadIdx.x / kWarpSize) & (warps - 1)) == 0;
      square_ = ptx::pinned(is_own ? lane : -1);
      to_mean_ = ptx::pinned(__fdividef(warps, 1.0F * kMostWarps * problem.depth));
    }
  }

  // These copies join the next group.
  WS_DEVICE void fetch_gains() const {
    fetch_weight(problem_.prologue.norm, all_gains_);
    fetch_weight(problem_.prologue.post_norm, all_gains_ - problem_.staged_pitch);
  }

  // Makes one group of copies.
  WS_DEVICE void fetch() const {
    if (__builtin_expect(problem_.input_in_vectors, 1)) {
#pragma unroll 1
      for (int k = 0; k < left_; k += stride_) {
        ptx::copy_async(&at(k), reinterpret_cast<const Pack<T>*>(source_ + k));
      }
    } else {
#pragma unroll 1
      for (int k = 0; k < left_; k += stride_) at(k) = gathered(k);
    }
    if (problem_.prologue.skip != nullptr) {
#pragma unroll 1
      for (int k = 0; k < left_; k += stride_)
        ptx::copy_async(&at(k + to_skip()), reinterpret_cast<const Pack<T>*>(skip_ + k));
    }
    ptx::commit_copies();
  }

  // Once that group has arrived.
  WS_DEVICE void prepare() const {
    if constexpr (sizeof(T) == 2) {
      const Prologue& prologue = problem_.prologue;
      if (prologue.skip != nullptr || prologue.norm.weight != nullptr) {
        Squares squares;
#pragma unroll 1
        for (int k = 0; k < left_; k += stride_) squares.add(load_pack<8>(own_ + k));
        if (prologue.skip != nullptr) squares = add_to_skip(squares);
        if (prologue.norm.weight != nullptr) normalise(squares);
      }
    }
  }

 private:
  static constexpr int N = kVectorWidth<T>;

  struct Squares {
    float sums[2] = {};

    WS_DEVICE void add(const Pack<T> pack) {
      float values[N];
      widen(pack, values);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i % 2] = fmaf(values[i], values[i], sums[i % 2]);
    }
  };

  WS_DEVICE Pack<T>& at(int k) const { return *reinterpret_cast<Pack<T>*>(own_ + k); }
  WS_DEVICE int to_skip() const { return problem_.block_rows * problem_.staged_pitch; }

  WS_DEVICE void fetch_weight(const Norm& norm, T* room) const {
    const auto* weight = static_cast<const T*>(norm.weight);
#pragma unroll 1
    for (int k = threadIdx.x * 8; weight != nullptr && k < problem_.depth; k += blockDim.x * 8)
      ptx::copy_async_zero_filled(room + k, weight + k, kVectorBytes);
  }

  WS_DEVICE Pack<T> gathered(int k) const {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = k + i < left_ ? source_[k + i] : T{};
    return Pack<T>::of(elements);
  }

  // One over the row's root mean square. A row with fewer warps than kMostWarps repeats their sums
  // to fill its `slots`. The barrier also makes the norms' weights visible.
  WS_DEVICE float inverse_rms(const Squares& own, float* slots, float eps) const {
    const float of_warp = warp_reduce<Sum>(own.sums[0] + own.sums[1]);
    if (square_ >= 0) slots[square_] = of_warp;
    __syncthreads();
    const Pack<float> a = load_pack<4>(slots);
    const Pack<float> b = load_pack<4>(slots + 4);
    const float sum = ((a[0] + a[1]) + (a[2] + a[3])) + ((b[0] + b[1]) + (b[2] + b[3]));
    return rsqrtf(fmaf(sum, to_mean_, eps));
  }

  // Calls put(k, values) with each of the thread's vectors, normalised.
  template <class Put>
  WS_DEVICE void each_normalised(float inverse, float offset, const T* weight, Put put) const {
#pragma unroll 1
    for (int k = 0; k < left_; k += stride_) {
      float gains[8];
      float values[8];
      widen(load_pack<8>(weight + k), gains);
      widen(load_pack<8>(own_ + k), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * inverse * (offset + gains[i]);
      put(k, values);
    }
  }

  WS_DEVICE void normalise(const Squares& squares) const {
    const Norm& norm = problem_.prologue.norm;
    const float inverse = inverse_rms(squares, squares_, norm.eps);
    each_normalised(inverse, norm.offset, gains_,
                    [&](int k, float (&values)[8]) { at(k) = narrow<T>(values); });
  }

  // Returns the squares of the sum.
  WS_DEVICE Squares add_to_skip(const Squares& squares) const {
    const Norm& norm = problem_.prologue.post_norm;
    const float inverse = inverse_rms(squares, squares_ + kMostWarps, norm.eps);
    Squares of_sum;
    const T* gains = gains_ - problem_.staged_pitch;
    each_normalised(inverse, norm.offset, gains, [&](int k, float (&values)[8]) {
      float skipped[8];
      widen(load_pack<8>(own_ + to_skip() + k), skipped);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += skipped[i];
      const Pack<T> sum = narrow<T>(values);
      at(k) = sum;
      if (k < summed_) store_pack(sum_ + k, sum);
      of_sum.add(sum);
    });
    return of_sum;
  }

  const Problem& problem_;
  T* all_gains_;
  int stride_;
  // These count from the thread's first vector.
  int left_;
  int summed_ = 0;
  const T* source_;
  const T* skip_ = nullptr;
  T* sum_ = nullptr;
  T* own_;
  const T* gains_ = nullptr;
  // The row's slots, this lane's among them or -1, and what makes a mean of their sum.
  float* squares_ = nullptr;
  int square_ = -1;
  float to_mean_ = 0;
};

}  // namespace warpsmith::projection
