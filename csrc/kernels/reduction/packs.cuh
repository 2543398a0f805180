#pragma once

#include "device/pack.cuh"
#include "device/reducers.cuh"

namespace warpsmith::reduction {

// For a load that is past the end. Reducing padding is cheaper than branching around it, which also
// invites the compiler to put each load beside its use and so wait for them one by one.
template <class Reducer, class T, int N = kVectorWidth<T>>
WS_DEVICE Pack<T, N> padding() {
  return Pack<T, N>::filled(from_float<T>(Reducer::padding()));
}

// Reduces the first `valid` elements of a pack by themselves and then merges, which shortens both
// a sum's chain of roundings and the chain of instructions that wait for each other.
template <class Reducer, class T, int N>
WS_DEVICE auto push_pack(typename Reducer::State state, const Pack<T, N>& pack, int position,
                         int valid = N) {
  float values[N];
  widen(pack, values);
  auto own = Reducer::identity();
  if constexpr (std::is_same_v<Reducer, Nearby<MaxAndTies>>) {
    // Finding the maximum first halves the instructions.
#pragma unroll
    for (int i = 0; i < N; ++i)
      own.value = Max::merge(own.value, i < valid ? values[i] : own.value);
#pragma unroll
    for (int i = 0; i < N; ++i) own.ties += i < valid && values[i] == own.value ? 1.0F : 0.0F;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      own = Reducer::push(own, i < valid ? values[i] : Reducer::padding(), i);
  }
  if constexpr (std::is_same_v<Reducer, Nearby<ArgMax>>) {
    return Reducer::push(state, own.value, position + own.position);
  } else {
    return Reducer::merge(state, own);
  }
}

}  // namespace warpsmith::reduction
