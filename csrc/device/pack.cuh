// Thread scope: neighbouring elements moved by one instruction.
#pragma once

#include "device/numeric.cuh"
#include "device/ptx/load.cuh"
#include "device/ptx/store.cuh"

namespace warpsmith {

template <class T>
inline constexpr int kVectorWidth = kVectorBytes / sizeof(T);

// N elements as raw 32-bit words. An array of 16-bit values would take a register each.
template <class T, int N = kVectorWidth<T>>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kWords = N * sizeof(T) / 4;
  uint32_t words[kWords];

  static WS_DEVICE Pack of(const T (&elements)[N]) {
    Pack pack;
    memcpy(pack.words, elements, sizeof(pack));
    return pack;
  }

  static WS_DEVICE Pack filled(T element) {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = element;
    return of(elements);
  }

  // `i` must be known at compile time, or the pack moves to local memory.
  WS_DEVICE T operator[](int i) const {
    T elements[N];
    memcpy(elements, words, sizeof(elements));
    return elements[i];
  }
};

// A pack of one lets the same kernel serve tensors that vectors cannot.
template <class T>
struct Pack<T, 1> {
  T element;

  static WS_DEVICE Pack of(const T (&elements)[1]) { return {elements[0]}; }
  static WS_DEVICE Pack filled(T element) { return {element}; }
  WS_DEVICE T operator[](int) const { return element; }
};

// `pointer` must be aligned to the whole pack.
template <int N, class T>
WS_DEVICE Pack<T, N> load_pack(const T* pointer) {
  return *reinterpret_cast<const Pack<T, N>*>(pointer);
}

// From global memory that is read only once.
template <class T>
WS_DEVICE Pack<T> stream_pack(const T* pointer) {
  Pack<T> pack;
  ptx::load_streaming(pack.words, pointer);
  return pack;
}

// To global memory.
template <class T, int N>
WS_DEVICE void store_pack(T* pointer, const Pack<T, N>& pack) {
  if constexpr (N > 1 && sizeof(pack) >= 8) {
    ptx::store_words(pointer, pack.words);
  } else {
    *reinterpret_cast<Pack<T, N>*>(pointer) = pack;
  }
}

// Needs no alignment, and takes N loads.
template <int N, class T>
WS_DEVICE Pack<T, N> gather_pack(const T* pointer, int64_t step) {
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; ++i) elements[i] = pointer[i * step];
  return Pack<T, N>::of(elements);
}

// Needs no alignment either.
template <class T, int N>
WS_DEVICE void scatter(T* pointer, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pointer[i] = from_float<T>(values[i]);
}

namespace detail {

// A bfloat16 is the top half of a float32, so widening it is a shift or a mask.
WS_DEVICE float2 widen_pair(uint32_t word, BFloat16) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
}
WS_DEVICE float2 widen_pair(uint32_t word, Half) {
  __half2 pair;
  memcpy(&pair, &word, sizeof(word));
  return __half22float2(pair);
}

WS_DEVICE __nv_bfloat162 round_pair(float low, float high, BFloat16) {
  return __floats2bfloat162_rn(low, high);
}
WS_DEVICE __half2 round_pair(float low, float high, Half) {
  return __floats2half2_rn(low, high);
}

}  // namespace detail

template <class T, int N>
WS_DEVICE void widen(const Pack<T, N>& pack, float (&values)[N]) {
  if constexpr (sizeof(T) == 2 && N > 1) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 pair = detail::widen_pair(pack.words[i], T{});
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(pack[i]);
  }
}

template <class T, int N>
WS_DEVICE Pack<T, N> narrow(const float (&values)[N]) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const auto pair = detail::round_pair(values[2 * i], values[2 * i + 1], T{});
      memcpy(&pack.words[i], &pair, sizeof(pair));
    }
    return pack;
  } else {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = from_float<T>(values[i]);
    return Pack<T, N>::of(elements);
  }
}

}  // namespace warpsmith
