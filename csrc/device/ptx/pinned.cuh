// Keeps a value in its register, for code in which each instruction's latency counts. To save a
// register, ptxas may work a value out again at each use, and opaque() does not stop it. A shuffle
// does. A whole warp calls these.
#pragma once

#include "device/ptx/address.cuh"

namespace warpsmith::ptx {

template <class Number>
WS_DEVICE Number pinned(Number number) {
  return __shfl_sync(0xffffffffU, number, threadIdx.x % kWarpSize);
}

template <class T>
WS_DEVICE T* global_of_lane(T* pointer, int lane) {
  const size_t address = __shfl_sync(0xffffffffU, __cvta_generic_to_global(pointer), lane);
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <class T>
WS_DEVICE T* pinned_global(T* pointer) {
  return global_of_lane(pointer, threadIdx.x % kWarpSize);
}

template <class T>
WS_DEVICE T* pinned_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(pinned(shared_address(pointer))));
}

}  // namespace warpsmith::ptx
