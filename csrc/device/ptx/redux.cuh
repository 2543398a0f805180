// A warp's largest integer, in one instruction from Ampere on.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

WS_DEVICE uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffU, value);
#else
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value = larger(value, __shfl_xor_sync(0xffffffffU, value, distance));
  return value;
#endif
}

}  // namespace warpsmith::ptx
