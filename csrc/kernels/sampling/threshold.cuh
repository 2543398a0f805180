// A block finds the score at which top-k or top-p cuts, with no sort: a radix select, which fixes
// one byte of the answer in each pass. Weights are integers, so their order of arrival is harmless.
#pragma once

#include "device/numeric.cuh"
#include "device/warp.cuh"

namespace warpsmith::sampling {

// Unsigned integers in the order of the floats.
WS_DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

class Threshold {
 public:
  // The highest key at and above which the weights add up to `target`, or 0 if all fall short.
  // each(add) calls add(key, weight) for this thread's share of the items.
  template <class Each>
  WS_DEVICE uint32_t find(int target, Each each) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      for (int i = threadIdx.x; i < kCopies * kPitch; i += blockDim.x) bins_[i] = 0;
      __syncthreads();
      each([&](uint32_t key, int weight) {
        if (weight > 0 && (key ^ found) >> shift >> 8 == 0)
          atomicAdd(&bins_[lane % kCopies * kPitch + (key >> shift) % kBins], weight);
      });
      __syncthreads();
      if (threadIdx.x < kWarpSize) choose(target);
      __syncthreads();
      if (digit_ < 0) return found;
      found |= static_cast<uint32_t>(digit_) << shift;
      target = left_;
    }
    return found;
  }

 private:
  static constexpr int kBins = 256;
  // Most scores share their first byte, and would all wait for one word.
  static constexpr int kCopies = 8;
  static constexpr int kPitch = kBins + 1;
  static constexpr int kLaneBins = kBins / kWarpSize;

  // Lane 0 has the highest bins.
  WS_DEVICE void choose(int target) {
    const int highest = kBins - 1 - threadIdx.x * kLaneBins;
    int weights[kLaneBins] = {};
    int total = 0;
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) weights[i] += bins_[copy * kPitch + highest - i];
      total += weights[i];
    }
    int left = target - (warp_running_total(total) - total);
    if (threadIdx.x == kWarpSize - 1 && left > total) digit_ = -1;
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) {
      if (left > 0 && left <= weights[i]) {
        digit_ = highest - i;
        left_ = left;
      }
      left -= weights[i];
    }
  }

  int bins_[kCopies * kPitch];
  int digit_;
  int left_;
};

}  // namespace warpsmith::sampling
