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

// Reads only the first `bytes` of an aligned vector, perhaps none, and fills the rest with zeros.
WS_DEVICE void copy_async_zero_filled(void* shared, const void* global, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
#else
  *static_cast<uint4*>(shared) =
      bytes == kVectorBytes ? *static_cast<const uint4*>(global) : uint4{};
#pragma unroll 1
  for (int i = 0; i < bytes % kVectorBytes; ++i) {
    static_cast<char*>(shared)[i] = static_cast<const char*>(global)[i];
  }
#endif
}

// The same for a whole vector or none, which L2 should evict first.
WS_DEVICE void copy_async_once(void* shared, const void* global, bool exists) {
#if __CUDA_ARCH__ >= 800
  // The minimum changes nothing. It keeps ptxas 13.0 from folding a uniform register into the
  // address, which together with a policy it encodes as an illegal instruction.
  const uint32_t address = min(shared_address(shared), 0x7fffffffU);
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy; }"
      :
      : "r"(address), "l"(global), "r"(exists ? kVectorBytes : 0)
      : "memory");
#else
  copy_async_zero_filled(shared, global, exists ? kVectorBytes : 0);
#endif
}

// A vector of a long run, for which L2 should fetch 256 bytes at a time.
WS_DEVICE void copy_async_in_run(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
               :
               : "r"(shared_address(shared)), "l"(global)
               : "memory");
#else
  copy_async_zero_filled(shared, global, kVectorBytes);
#endif
}

WS_DEVICE void copy_async_or_zero(float* shared, const float* global, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(int{exists})
      : "memory");
#else
  *shared = exists ? *global : 0.0F;
#endif
}

// Makes a group of this thread's copies since the last group.
WS_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest `Pending` groups.
template <int Pending>
WS_DEVICE void wait_for_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Waits for this thread's copies. Another thread may read them only after a barrier.
WS_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace warpsmith::ptx
