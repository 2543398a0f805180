// Warp scope: one token's scores.
#pragma once

#include "device/reducers.cuh"
#include "kernels/experts/route.h"

namespace warpsmith::experts {

// It has the order of the floats, with NaN on top. No float has 0, which stands for none.
WS_DEVICE uint32_t key_of(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);
  return x != x ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

// One token's logits. Lane l has those of experts l, l + 32, and so on.
template <int Count>
class Scores {
 public:
  float logits[Count];

  WS_DEVICE Scores(const RouteArgs& args, int64_t token) : args_(args) {
    // With the branch around each load, each would wait for the one before it.
    if (args.logits.dtype == DType::kBFloat16) {
      load<BFloat16>(token);
    } else if (args.logits.dtype == DType::kFloat16) {
      load<Half>(token);
    } else {
      load<float>(token);
    }
  }

  // It comes before the first call of of().
  WS_DEVICE void sum_up() {
    if (args_.is_sigmoid) return;
#pragma unroll
    for (const float logit : logits) top_ = Max::merge(top_, logit);
    top_ = warp_reduce<Max>(top_);
    float sum = 0;
#pragma unroll
    for (const float logit : logits) sum += expf(logit - top_);
    inverse_ = 1 / warp_reduce<Sum>(sum);
  }

  static WS_DEVICE int expert(int i) { return i * kWarpSize + threadIdx.x % kWarpSize; }
  WS_DEVICE bool has(int i) const { return expert(i) < static_cast<int>(args_.experts); }

  WS_DEVICE float of(float logit) const {
    return args_.is_sigmoid ? __fdividef(1, 1 + expf(-logit)) : expf(logit - top_) * inverse_;
  }

  // Each lane may ask for another.
  WS_DEVICE float logit_of(int wanted) const {
    float found = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float logit = __shfl_sync(0xffffffffU, logits[i], wanted % kWarpSize);
      found = wanted / kWarpSize == i ? logit : found;
    }
    return found;
  }

  // From the scores that the lanes have chosen to their weights.
  WS_DEVICE float factor(float chosen_score) const {
    constexpr float kLeastSum = 1e-20F;
    return args_.normalizes ? 1 / (warp_reduce<Sum>(chosen_score) + kLeastSum) : 1;
  }

 private:
  template <class T>
  WS_DEVICE void load(int64_t token) {
    const T* row = static_cast<const T*>(args_.logits.data) + token * args_.experts;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      logits[i] = to_float(has(i) ? row[expert(i)] : from_float<T>(minus_infinity()));
  }

  const RouteArgs& args_;
  float top_ = minus_infinity();
  float inverse_ = 1;
};

}  // namespace warpsmith::experts
