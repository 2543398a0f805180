// Grid scope. Positions are 64-bit: a product of two 32-bit built-ins wraps at 2^32 threads.
#pragma once

#include "core/portable.h"

namespace warpsmith {

WS_DEVICE int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

WS_DEVICE int64_t threads_in_grid() {
  return int64_t{gridDim.x} * blockDim.x;
}

}  // namespace warpsmith
