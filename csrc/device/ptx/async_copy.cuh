// Copies from global to shared memory that hold no registers while they are in flight.
#pragma once

#include "device/ptx/address.cuh"

namespace warpsmith::ptx {

// T is 8 or 16 bytes, and aligned to that. Before Ampere this is an ordinary load and store.
template <class T>
WS_DEVICE void copy_async(T* shared, const T* global) {
  static_assert(sizeof(T) == 8 || sizeof(T) == 16);
#if __CUDA_ARCH__ >= 800
  const uint32_t address = shared_address(shared);
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(global) : "memory");
  }
#else
  *shared = *global;
#endif
}

// Waits for this thread's copies. Another thread may read them only after a barrier.
WS_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace warpsmith::ptx
