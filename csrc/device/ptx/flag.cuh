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

// Counts one arrival of `count`, and returns whether it is the last, which leaves the counter at
// zero again and sees what the others wrote before theirs.
WS_DEVICE bool arrive_at_counter(int* counter, int count) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return earlier == count - 1;
}

}  // namespace warpsmith::ptx
