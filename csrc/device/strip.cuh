// Thread scope: adjacent elements of a row, as one vector where they are whole and aligned.
// `count` is the distance to the end of the row.
#pragma once

#include "device/pack.cuh"

namespace warpsmith {

// Beyond the end it gives zeros.
template <int Width, class T>
WS_DEVICE Pack<T, Width> load_strip(const T* from, int count) {
  if (count >= Width && is_aligned(from, Width * sizeof(T))) return load_pack<Width>(from);
  T elements[Width];
#pragma unroll
  for (int i = 0; i < Width; ++i) elements[i] = i < count ? from[i] : T{};
  return Pack<T, Width>::of(elements);
}

template <class T, int Width>
WS_DEVICE void store_strip(T* to, const float (&values)[Width], int count) {
  if (count >= Width && is_aligned(to, Width * sizeof(T))) return store_pack(to, narrow<T>(values));
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    if (i < count) to[i] = from_float<T>(values[i]);
  }
}

}  // namespace warpsmith
