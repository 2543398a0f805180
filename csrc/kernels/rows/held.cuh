// A program is the arithmetic of one row. Each thread makes one, and it may read global memory.
//
//   Problem, In, Out        its kernel argument, which extends rows::Problem, and its element types
//   kInputs, kPackWidth     how many rows it reads, and how many elements move together
//   kReduces, kMaps         a program may leave out either step
//   kSkipsPadding           it spends nothing on packs that do not exist
//   kStretches              as Situation::stretches
//   Reducer, padding()      how states merge, and what stands in for packs past the row's end
//   Program(problem, row)
//   push(state, held, places)    adds this thread's packs
//   record(state)           one thread of the row calls it, to keep the statistics
//   map(state)(x, position) turns N elements of each input into N outputs, in x[0]
#pragma once

#include "device/pack.cuh"
#include "kernels/rows/rows.h"

namespace warpsmith::rows {

template <int N>
WS_DEVICE constexpr int length_of(const float (&)[N]) {
  return N;
}

// Where a thread's packs of N elements lie in their row: first, first + spacing, and so on.
template <int N>
struct Places {
  int64_t start;  // of pack 0
  int first;
  int spacing;
  int end;

  WS_DEVICE int pack(int i) const { return first + i * spacing; }
  WS_DEVICE bool exists(int i) const { return pack(i) < end; }
  WS_DEVICE int position(int i) const { return static_cast<int>(start) + pack(i) * N; }
};

// `Count` packs of N elements from each input, held in registers as they came from memory.
template <class Program, int Count, int N = Program::kPackWidth>
struct Held {
  using In = typename Program::In;
  static constexpr int kInputs = Program::kInputs;

  Pack<In, N> packs[kInputs][Count];

  static WS_DEVICE Pack<In, N> padding() {
    return Pack<In, N>::filled(from_float<In>(Program::padding()));
  }

  // Calls visit(x, position) for each pack that exists, widened to float x[kInputs][N].
  template <class Visit>
  WS_DEVICE void each(const Places<N>& places, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!places.exists(i)) continue;
      float x[kInputs][N];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) widen(packs[input][i], x[input]);
      visit(x, places.position(i));
    }
  }

  // All packs side by side, padding included, for a program that needs no positions.
  WS_DEVICE void widen_all(float (&x)[kInputs][Count * N]) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        widen(packs[input][i], reinterpret_cast<float (&)[N]>(x[input][i * N]));
      }
    }
  }

  // `output` is where pack 0 goes.
  template <class Out, class Map>
  WS_DEVICE void store(Out* output, const Places<N>& places, const Map& map) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!places.exists(i)) continue;
      float x[kInputs][N];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) widen(packs[input][i], x[input]);
      map(x, places.position(i));
      store_pack(output + places.pack(i) * N, narrow<Out>(x[0]));
    }
  }
};

// What most programs leave as it is.
template <class ProblemType, class T, int InputCount>
struct ProgramOf {
  using Problem = ProblemType;
  using In = T;
  using Out = T;
  static constexpr int kInputs = InputCount;
  static constexpr int kPackWidth = kVectorWidth<T>;
  static constexpr bool kReduces = true;
  static constexpr bool kMaps = true;
  static constexpr bool kSkipsPadding = true;
  static constexpr bool kStretches = false;

  static WS_DEVICE float padding() { return 0.0F; }
};

}  // namespace warpsmith::rows
