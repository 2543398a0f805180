#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// 16 bytes of global memory that are read once, so that L1 need not keep them. That takes 3% off a
// reduction on an H200. Asking L2 for 256 bytes at a time as well made it 8% slower.
WS_DEVICE void load_streaming(uint32_t (&words)[4], const void* global) {
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
}

// A read-only word or, if it is not wanted, any bits: a default would take an instruction.
WS_DEVICE uint32_t load_if(bool wanted, const uint32_t* global) {
  uint32_t word;
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
      : "=r"(word)
      : "l"(global), "r"(int{wanted}));
  return word;
}

// Hides how a pointer or an index was worked out, so that the compiler keeps it and does not do so
// again.
template <class T>
WS_DEVICE const T* opaque(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

WS_DEVICE int opaque(int index) {
  asm volatile("" : "+r"(index));
  return index;
}

// Asks L2 for the line at this address. L2 is coherent, so this is safe even while another kernel
// may still write there.
WS_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The same for a run of bytes, by the 64 that memory delivers at once.
WS_DEVICE void prefetch_to_l2(const void* global, int bytes) {
#pragma unroll 1
  for (int i = 0; i < bytes; i += 64) prefetch_to_l2(static_cast<const char*>(global) + i);
}

}  // namespace warpsmith::ptx
