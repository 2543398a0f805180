// Warp scope: lanes exchange registers directly, with no memory and no barrier.
//
// A reducer, here and in the wider scopes, is a type with
//   State                     a trivially copyable struct, a whole number of 32-bit words
//   identity()                the State of no elements
//   merge(State, State)       associative and commutative
#pragma once

#include "core/portable.h"

namespace warpsmith {

template <class T>
WS_DEVICE T shuffle_xor(const T& value, int lane_mask) {
  static_assert(sizeof(T) % 4 == 0);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(0xffffffffU, word, lane_mask);
  T result;
  memcpy(&result, words, sizeof(T));
  return result;
}

// Of this lane's value and those of the lanes before it.
template <class T>
WS_DEVICE T warp_running_total(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(0xffffffffU, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

// The smallest group that has a lane for each of `count` values.
WS_DEVICE int lanes_for(int count) {
  return 1 << (32 - __clz(count - 1));
}

// Whether Reducer::merge_lanes(states, lanes) does a warp's merging in fewer instructions.
template <class Reducer>
inline constexpr bool kMergesLanes = false;

// Merges within each aligned group of `lanes` lanes, a power of two, and gives every lane its
// group's result, for N reductions side by side. All 32 lanes must call it.
template <class Reducer, int N>
WS_DEVICE void warp_reduce_each(typename Reducer::State (&states)[N], int lanes) {
  if constexpr (kMergesLanes<Reducer>) {
    Reducer::merge_lanes(states, lanes);
  } else {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
#pragma unroll
      for (auto& state : states) state = Reducer::merge(state, shuffle_xor(state, distance));
    }
  }
}

template <class Reducer>
WS_DEVICE typename Reducer::State warp_reduce(typename Reducer::State state,
                                              int lanes = kWarpSize) {
  typename Reducer::State states[1] = {state};
  warp_reduce_each<Reducer>(states, lanes);
  return states[0];
}

}  // namespace warpsmith
