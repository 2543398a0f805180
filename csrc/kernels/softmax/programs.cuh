// Softmax and its gradient have one form: reduce the row to a State, then map each element with it.
// A program is that arithmetic; the kernels decide only where the row waits in between.
//
//   Reducer, padding()      how states merge, and an input value that changes no state
//   push(state, x)          adds N elements of each input
//   Map(state)(x...)        one output element
//   whole_row(x, at, each)  both steps for a row in one thread's registers, into x[0]. at(input, i)
//                           is an element, and each(visit) calls visit(i) along the row
#pragma once

#include "device/reducers.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {

template <class Input, class Output, int Inputs>
struct ProgramTypes {
  using In = Input;
  using Out = Output;
  using Wider = std::conditional_t<(sizeof(In) > sizeof(Out)), In, Out>;
  using Math = MathFor<Wider>;
  static constexpr int kInputs = Inputs;
  static constexpr int kPackWidth = kVectorBytes / sizeof(Wider);
};

template <class In, class Out, bool Log>
struct Forward : ProgramTypes<In, Out, 1> {
  using Math = typename Forward::ProgramTypes::Math;
  using Reducer = MaxAndExpSum<Math>;
  using State = typename Reducer::State;

  static WS_DEVICE float padding() { return minus_infinity(); }

  template <int N>
  static WS_DEVICE State push(State state, const float (&x)[1][N]) {
    return Reducer::push_all(state, x[0]);
  }

  template <int N, class At, class Each>
  static WS_DEVICE void whole_row(float (&x)[1][N], At at, Each each) {
    float max = kLowestFloat;
    each([&](int i) { max = fmaxf(max, x[0][i] = at(0, i)); });
    float sum = 0.0F;
    each([&](int i) {
      const float exponential = Math::exp(x[0][i] - max);
      sum += exponential;
      x[0][i] = Log ? x[0][i] - max : exponential;
    });
    const float scale = Log ? logf(sum) : Math::divide(1.0F, sum);
    each([&](int i) { x[0][i] = Log ? x[0][i] - scale : x[0][i] * scale; });
  }

  struct Map {
    float max;
    float scale;

    Map() = default;
    WS_DEVICE explicit Map(State row)
        : max(row.max),
          scale(Log           ? logf(row.sum)
                : Math::kFull ? 1.0F / row.sum
                              : __log2f(row.sum)) {}
    // The maximum goes first and alone: beside a large one, the rest would be rounded away.
    WS_DEVICE float operator()(float x, float) const {
      if (Log) return (x - max) - scale;
      // For 16 bits, dividing in the exponent saves an instruction.
      return Math::kFull ? expf(x - max) * scale : ptx::exp2_approx(fmaf(x - max, kLog2E, -scale));
    }
  };
};

template <class In, class Out, bool Log>
struct Backward : ProgramTypes<In, Out, 2> {
  using Math = typename Backward::ProgramTypes::Math;
  using Reducer = Sum;
  using State = float;

  static WS_DEVICE float padding() { return 0.0F; }

  template <int N>
  static WS_DEVICE State push(State state, const float (&grad_and_y)[2][N]) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += Log ? grad_and_y[0][i] : grad_and_y[0][i] * grad_and_y[1][i];
    return state + sum;
  }

  struct Map {
    float total;

    Map() = default;
    WS_DEVICE explicit Map(State row) : total(row) {}
    WS_DEVICE float operator()(float grad, float y) const {
      return Log ? grad - Math::exp(y) * total : y * (grad - total);
    }
  };

  template <int N, class At, class Each>
  static WS_DEVICE void whole_row(float (&x)[2][N], At at, Each each) {
    float total = 0.0F;
    each([&](int i) { total += Log ? at(0, i) : at(0, i) * at(1, i); });
    each([&](int i) { x[0][i] = Map(total)(at(0, i), at(1, i)); });
  }
};

namespace detail {

template <template <class, class, bool> class Program, class In, class Out, class Body>
Status with_log(bool log, Body& body) {
  return log ? body(Program<In, Out, true>{}) : body(Program<In, Out, false>{});
}

}  // namespace detail

// Each calls body(Program{}).
template <class Body>
Status dispatch_forward(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.input_dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const bool log = plan.function == Function::kLogSoftmax;
    return plan.output_dtype == DType::kFloat32 ? detail::with_log<Forward, T, float>(log, body)
                                                : detail::with_log<Forward, T, T>(log, body);
  });
}

template <class Body>
Status dispatch_backward(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.output_dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const bool log = plan.function == Function::kLogSoftmaxBackward;
    return plan.input_dtype == DType::kFloat32 ? detail::with_log<Backward, float, T>(log, body)
                                               : detail::with_log<Backward, T, T>(log, body);
  });
}

template <class Body>
Status dispatch(const Plan& plan, Body&& body) {
  return input_count(plan.function) == 1 ? dispatch_forward(plan, body)
                                         : dispatch_backward(plan, body);
}

}  // namespace warpsmith::softmax
