// Thread scope: vectors that do not start on a 16-byte boundary.
#pragma once

#include "device/pack.cuh"

namespace warpsmith {

// Elements from the last multiple of N to `pointer`.
template <int N, class T>
WS_DEVICE int past_boundary(const T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) / sizeof(T) % N;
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

  // The vector at `first`, with `filler` for what lies outside. Rolled, to keep this rare path
  // short: each element is shifted in from the top.
  template <int N>
  WS_DEVICE Pack<T, N> clipped(const T* first, T filler = T()) const {
    T elements[N] = {};
#pragma unroll 1
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j + 1 < N; ++j) elements[j] = elements[j + 1];
      elements[N - 1] = holds(first + i, 1) ? first[i] : filler;
    }
    return Pack<T, N>::of(elements);
  }
};

// The two aligned vectors that an unaligned one straddles. get() waits for the loads.
template <class T, int N = kVectorWidth<T>>
struct Straddle {
  Pack<T, N> low;
  Pack<T, N> high;
  int shift = 0;  // in bytes

  static WS_DEVICE bool fits(const T* first, const Extent<T>& extent) {
    return extent.holds(first - past_boundary<N>(first), 2 * N);
  }

  // Needs fits().
  WS_DEVICE void load(const T* first) {
    const int past = past_boundary<N>(first);
    low = load_pack<N>(first - past);
    if (past != 0) high = load_pack<N>(first - past + N);
    shift = past * sizeof(T);
  }

  static WS_DEVICE Straddle within(const Extent<T>& extent, const T* first) {
    Straddle read;
    if (fits(first, extent)) {
      read.load(first);
    } else {
      read.low = extent.template clipped<N>(first);
    }
    return read;
  }

  // The branch pays where whole warps are often aligned.
  template <bool Branch = false>
  WS_DEVICE Pack<T, N> get() const {
    constexpr int kWords = Pack<T, N>::kWords;
    if (Branch && shift == 0) return low;
    uint32_t words[2 * kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = low.words[i];
      words[i + kWords] = high.words[i];
    }
    // Selects stand in for an index, which would move the words to local memory.
#pragma unroll
    for (int step = kWords / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kWords + step; ++i)
        words[i] = (shift & 4 * step) ? words[i + step] : words[i];
    }
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] =
          sizeof(T) >= 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * shift);
    }
    return pack;
  }
};

// Where lanes hold neighbouring packs: the pack that starts `shift` elements into this lane's. All
// 32 lanes must call it, and the last one's result means nothing.
template <class T, int N>
WS_DEVICE Pack<T, N> shift_across_lanes(const Pack<T, N>& own, int shift) {
  Straddle<T, N> pair{own, own, shift * static_cast<int>(sizeof(T))};
#pragma unroll
  for (uint32_t& word : pair.high.words) word = __shfl_down_sync(0xffffffffU, word, 1);
  return pair.get();
}

}  // namespace warpsmith
