// The norms' arithmetic, for the kernels of kernels/rows.
#pragma once

#include "device/reducers.cuh"
#include "kernels/norm/launchers.h"
#include "kernels/rows/held.cuh"
#include "kernels/rows/parameter.cuh"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::norm {

template <class T, bool Centred, int Inputs>
struct Forward : rows::ProgramOf<Problem, T, Inputs> {
  using Reducer = std::conditional_t<Centred, Moments, Sum>;
  using State = typename Reducer::State;
  static constexpr bool kStretches = Inputs == 1;

  const Problem& problem;
  int64_t row;

  WS_DEVICE Forward(const Problem& problem, int64_t row) : problem(problem), row(row) {}

  // The sum is normalised as it is stored, so that the two results agree.
  template <int N>
  static WS_DEVICE Pack<T, N> add_residual(float (&x)[2][N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[0][i] += x[1][i];
    const Pack<T, N> sum = narrow<T>(x[0]);
    widen(sum, x[0]);
    return sum;
  }

  template <int Count, int N>
  WS_DEVICE State push(State state, const rows::Held<Forward, Count, N>& held,
                       const rows::Places<N>& places) const {
    held.each(places, [&](auto& x, int) {
      if constexpr (Inputs == 2) add_residual(x);
      if constexpr (Centred) {
        state = Moments::push_all(state, x[0]);
      } else {
        float squares = 0.0F;
#pragma unroll
        for (int i = 0; i < N; ++i) squares = fmaf(x[0][i], x[0][i], squares);
        state += squares;
      }
    });
    return state;
  }

  WS_DEVICE Statistics statistics(State state) const {
    if constexpr (Centred) {
      return {state.mean, rsqrtf(fmaf(state.squares, problem.inverse_width, problem.epsilon))};
    } else {
      return {0.0F, rsqrtf(fmaf(state, problem.inverse_width, problem.epsilon))};
    }
  }

  WS_DEVICE void record(State state) const {
    if (problem.statistics != nullptr) problem.statistics[row] = statistics(state);
  }

  struct Map {
    const Problem& problem;
    T* sum;
    Statistics of_row;

    template <int N>
    WS_DEVICE void operator()(float (&x)[Inputs][N], int position) const {
      float weight[N];
      float bias[N];
      // One test in place of six.
      if (N == kVectorWidth<T> && problem.vector_parameters) {
        widen(load_pack<N>(static_cast<const T*>(problem.weight.data) + position), weight);
        if (Centred) widen(load_pack<N>(static_cast<const T*>(problem.bias.data) + position), bias);
#pragma unroll
        for (float& value : weight) value = Centred ? value : value + problem.weight.offset;
      } else {
        rows::read_scale<T>(problem.weight, position, weight);
        if (Centred) rows::read_or<T>(0.0F, problem.bias, position, bias);
      }
      if constexpr (Inputs == 2) {
        // Only whole vectors are sure to be aligned.
        const Pack<T, N> rounded = add_residual(x);
        N == kVectorWidth<T> ? store_pack(sum + position, rounded) : scatter(sum + position, x[0]);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float normed = (Centred ? x[0][i] - of_row.mean : x[0][i]) * of_row.inverse_deviation;
        x[0][i] = Centred ? fmaf(normed, weight[i], bias[i]) : normed * weight[i];
      }
    }
  };

  WS_DEVICE Map map(State state) const {
    return {problem, static_cast<T*>(problem.sum) + row * problem.width, statistics(state)};
  }
};

// With n the normalised input and h the output's gradient times the weight, the input's gradient is
// (h - mean(h) - n mean(h n)) / deviation. RMS normalisation lacks the mean of h.
struct RowGradient {
  Statistics of_row;

  WS_DEVICE float normed(float x) const { return (x - of_row.mean) * of_row.inverse_deviation; }
  static WS_DEVICE float2 push(float2 sums, float h, float n) {
    return {sums.x + h, fmaf(h, n, sums.y)};
  }
  static WS_DEVICE float2 means(const GradientProblem& problem, float2 sums) {
    return {problem.centred ? sums.x * problem.inverse_width : 0.0F,
            sums.y * problem.inverse_width};
  }
  WS_DEVICE float gradient(float2 means, float h, float n, float addend) const {
    return fmaf(fmaf(-n, means.y, h - means.x), of_row.inverse_deviation, addend);
  }
};

template <class T>
struct Backward : rows::ProgramOf<GradientProblem, T, 2> {
  using Reducer = SumOfPairs;

  const GradientProblem& problem;
  RowGradient formula;
  rows::Parameter addend;

  WS_DEVICE Backward(const GradientProblem& problem, int64_t row)
      : problem(problem), formula{problem.statistics[row]} {
    if (problem.addend != nullptr)
      addend.data = static_cast<const T*>(problem.addend) + row * problem.width;
  }

  template <int Count, int N>
  WS_DEVICE float2 push(float2 state, const rows::Held<Backward, Count, N>& held,
                        const rows::Places<N>& places) const {
    held.each(places, [&](auto& x, int position) {
      float weight[N];
      rows::read_scale<T>(problem.weight, position, weight);
      float2 sums = Reducer::identity();
#pragma unroll
      for (int i = 0; i < N; ++i)
        sums = formula.push(sums, x[0][i] * weight[i], formula.normed(x[1][i]));
      state = Reducer::merge(state, sums);
    });
    return state;
  }

  WS_DEVICE void record(float2) const {}

  template <int N>
  WS_DEVICE void map_pack(float2 means, float (&x)[2][N], int position) const {
    float weight[N];
    float direct[N];
    rows::read_scale<T>(problem.weight, position, weight);
    rows::read_or<T>(0.0F, {addend.data}, position, direct);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x[0][i] = formula.gradient(means, x[0][i] * weight[i], formula.normed(x[1][i]), direct[i]);
    }
  }

  WS_DEVICE auto map(float2 sums) const {
    return [this, means = formula.means(problem, sums)](auto& x, int position) {
      map_pack(means, x, position);
    };
  }
};

// Calls body(Tag<Program>{}).
template <bool Centred, class Body>
Status dispatch_forward(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return plan.problem.sum != nullptr ? body(Tag<Forward<T, Centred, 2>>{})
                                       : body(Tag<Forward<T, Centred, 1>>{});
  });
}

}  // namespace warpsmith::norm
