// A word of global memory through which one block tells another that its writes are done.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// Whoever reads this value with read_flag() also sees the writes that came before it.
WS_DEVICE void set_flag(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

WS_DEVICE uint64_t read_flag(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace warpsmith::ptx
