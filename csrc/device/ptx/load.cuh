#pragma once

#include "device/ptx/address.cuh"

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

// ptxas sees through opaque(), and works a value out again at each use to save its register. It
// cannot see through a shuffle. A whole warp calls these.
template <class Number>
WS_DEVICE Number pinned(Number number) {
  return __shfl_sync(0xffffffffU, number, threadIdx.x % kWarpSize);
}

template <class T>
WS_DEVICE T* pinned_global(T* pointer) {
  return static_cast<T*>(__cvta_global_to_generic(pinned(__cvta_generic_to_global(pointer))));
}

template <class T>
WS_DEVICE T* pinned_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(pinned(shared_address(pointer))));
}

// Asks L2 for the line at this address. L2 is coherent, so this is safe even while another kernel
// may still write there.
WS_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace warpsmith::ptx
