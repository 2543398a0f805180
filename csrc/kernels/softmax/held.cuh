// Softmax's programs, for packs that run along a row and for packs that run across rows.
#pragma once

#include "kernels/rows/held.cuh"
#include "kernels/softmax/programs.cuh"

namespace warpsmith::softmax {

// As kernels/rows wants a program. Padding changes no state, so places do not matter.
template <class Program>
struct AlongRow : Program {
  using Problem = rows::Problem;
  using State = typename Program::State;
  static constexpr bool kReduces = true;
  static constexpr bool kMaps = true;
  static constexpr bool kSkipsPadding = false;

  WS_DEVICE AlongRow(const Problem&, int64_t) {}

  template <int Count, int N>
  WS_DEVICE State push(State state, const rows::Held<AlongRow, Count, N>& held,
                       const rows::Places<N>&) const {
    float values[Program::kInputs][Count * N];
    held.widen_all(values);
    return Program::push(state, values);
  }

  WS_DEVICE void record(State) const {}

  WS_DEVICE auto map(State state) const {
    return [map = typename Program::Map(state)](auto& x, int) {
#pragma unroll
      for (int i = 0; i < rows::length_of(x[0]); ++i)
        x[0][i] = map(x[0][i], x[Program::kInputs - 1][i]);
    };
  }
};

// Each place in a pack belongs to a row of its own.
template <class Program, int Count, int N = Program::kPackWidth>
struct Held : rows::Held<Program, Count, N> {
  using rows::Held<Program, Count, N>::packs;
  using Out = typename Program::Out;
  static constexpr int kInputs = Program::kInputs;

  WS_DEVICE void push_each(typename Program::State (&states)[N]) const {
    float values[N][kInputs][Count];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        float across[N];
        widen(packs[input][i], across);
#pragma unroll
        for (int place = 0; place < N; ++place) values[place][input][i] = across[place];
      }
    }
#pragma unroll
    for (int place = 0; place < N; ++place)
      states[place] = Program::push(states[place], values[place]);
  }

  WS_DEVICE Pack<Out, N> mapped_each(int i, const typename Program::Map (&maps)[N]) const {
    float first[N];
    float last[N];
    widen(packs[0][i], first);
    widen(packs[kInputs - 1][i], last);
#pragma unroll
    for (int place = 0; place < N; ++place) first[place] = maps[place](first[place], last[place]);
    return narrow<Out>(first);
  }
};

}  // namespace warpsmith::softmax
