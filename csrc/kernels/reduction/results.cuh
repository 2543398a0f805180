// What the reduction kernels share: which reducer runs, and where its result goes.
#pragma once

#include "device/reducers.cuh"
#include "kernels/reduction/launchers.h"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::reduction {

static_assert(sizeof(ArgMax::State) == state_bytes(Function::kArgMax));
static_assert(sizeof(MaxAndTies::State) == state_bytes(Function::kMaxAndTies));

// For a result of type T. Rounding to 16 bits hides a reciprocal's error.
template <class T = float>
WS_DEVICE float divided(const Problem& problem, float value) {
  if constexpr (sizeof(T) == 2) return value * problem.reciprocal;
  return problem.divisor == 1.0F ? value : value / problem.divisor;
}

WS_DEVICE void write_result(const Problem& problem, int64_t row, float value) {
  store_as(problem.output_dtype, problem.output, problem.destination(row), divided(problem, value));
}

WS_DEVICE void write_result(const Problem& problem, int64_t row, MaxAndTies::State state) {
  write_result(problem, row, state.value);
  problem.ties[problem.destination(row)] =
      state.value == minus_infinity() ? static_cast<float>(problem.length) : state.ties;
}

WS_DEVICE void write_result(const Problem& problem, int64_t row, ArgMax::State state) {
  static_cast<int64_t*>(problem.output)[problem.destination(row)] = state.position;
}

// For rows so short that finding each result's place and type would be most of the work.
template <class T, class State>
WS_DEVICE void write_result_of(const Problem& problem, int64_t row, State state) {
  if constexpr (std::is_same_v<State, float>) {
    if (problem.plain_output) {
      static_cast<T*>(problem.output)[row] = from_float<T>(divided<T>(problem, state));
      return;
    }
  }
  write_result(problem, row, state);
}

// A row in one piece has its result. Otherwise merge_pieces takes it from here.
template <class State>
WS_DEVICE void write_piece(const Problem& problem, void* partials, int64_t row, int64_t piece,
                           State state) {
  if (problem.pieces.value() == 1) {
    write_result(problem, row, state);
  } else {
    static_cast<State*>(partials)[piece * problem.rows + row] = state;
  }
}

template <class T>
WS_DEVICE float element_at(const Problem& problem, int64_t row, int64_t position) {
  const T* input = static_cast<const T*>(problem.input.data);
  return to_float(input[problem.row_start(row) + problem.input.index(position)]);
}

// The reducers that have a ladder.
template <class Body>
Status dispatch_ladder_reducer(Function function, Body&& body) {
  if (function == Function::kMax) return body(Max{});
  if (function == Function::kArgMax) return body(ArgMax{});
  return body(Sum{});
}

template <class Body>
Status dispatch_reducer(Function function, Body&& body) {
  if (function == Function::kMaxAndTies) return body(MaxAndTies{});
  return dispatch_ladder_reducer(function, body);
}

// Each calls body(T{}, Reducer{}).
template <class Body>
Status dispatch_ladder(const Pass& pass, Body&& body) {
  return dispatch_floating(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return dispatch_ladder_reducer(pass.function, [&](auto reducer) { return body(T{}, reducer); });
  });
}

template <class Body>
Status dispatch(const Pass& pass, Body&& body) {
  return dispatch_floating(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return dispatch_reducer(pass.function, [&](auto reducer) { return body(T{}, reducer); });
  });
}

}  // namespace warpsmith::reduction
