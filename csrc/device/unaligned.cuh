// Thread scope: vectors that do not start on a 16-byte boundary.
#pragma once

#include "device/pack.cuh"

namespace warpsmith {

// Elements from the last 16-byte boundary to `pointer`.
template <class T>
WS_DEVICE int past_boundary(const T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes / sizeof(T);
}

// The memory of a tensor. A vector may take in elements that its reader does not want, but none
// from outside this.
template <class T>
struct Extent {
  const T* begin;
  const T* end;

  WS_DEVICE Extent(const void* data, int64_t span)
      : begin(static_cast<const T*>(data)), end(begin + span) {}

  WS_DEVICE bool holds(const T* first, int count) const {
    return first >= begin && first + count <= end;
  }

  // The vector at `first`, with zeros for what lies outside. Rolled, to keep this rare path short:
  // each element is shifted in from the top.
  WS_DEVICE Pack<T> clipped(const T* first) const {
    constexpr int N = kVectorWidth<T>;
    T elements[N] = {};
#pragma unroll 1
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j + 1 < N; ++j) elements[j] = elements[j + 1];
      elements[N - 1] = holds(first + i, 1) ? first[i] : T();
    }
    return Pack<T>::of(elements);
  }
};

// The two aligned vectors that an unaligned one straddles. get() waits for the loads.
template <class T>
struct Straddle {
  static constexpr int N = kVectorWidth<T>;

  Pack<T> low;
  Pack<T> high;
  int shift = 0;  // in bytes

  static WS_DEVICE bool fits(const T* first, const Extent<T>& extent) {
    return extent.holds(first - past_boundary(first), past_boundary(first) == 0 ? N : 2 * N);
  }

  // Needs fits().
  WS_DEVICE void load(const T* first) {
    const int past = past_boundary(first);
    low = load_pack<N>(first - past);
    if (past != 0) high = load_pack<N>(first - past + N);
    shift = past * sizeof(T);
  }

  WS_DEVICE Pack<T> get() const {
    if (shift == 0) return low;
    // Selects stand in for an index, which would move the words to local memory.
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = low.words[i];
      words[i + 4] = high.words[i];
    }
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = (shift & 8) ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = (shift & 4) ? words[i + 1] : words[i];
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pack.words[i] = __funnelshift_r(words[i], words[i + 1], 8 * (shift & 3));
    }
    return pack;
  }
};

}  // namespace warpsmith
