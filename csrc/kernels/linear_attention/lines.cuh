#pragma once

#include "device/pack.cuh"

namespace warpsmith::linear_attention {

// A thread's vectors in global memory, some lines apart.
template <class T>
struct Lines {
  T* vector;
  int64_t step;

  WS_DEVICE T* next() { return (vector += step) - step; }

  WS_DEVICE void store_next(const uint4* shared, bool exists) {
    const Pack<T> pack = *reinterpret_cast<const Pack<T>*>(shared);
    if (T* own = next(); exists) store_pack(own, pack);
  }
};

}  // namespace warpsmith::linear_attention
