// The arithmetic of each elementwise function, written once for every step of the ladder.
#pragma once

#include "device/activations.cuh"
#include "device/pack.cuh"
#include "kernels/elementwise/elementwise.h"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::elementwise {

template <Function Kind>
struct Arity {
  static constexpr int kInputs = input_count(Kind);
  static constexpr int kOutputs = most_outputs(Kind);
  static constexpr int kRequiredOutputs = output_count(Kind);

  static WS_DEVICE bool writes(void* const* outputs, int i) {
    return i < kRequiredOutputs || outputs[i] != nullptr;
  }
};

struct Add : Arity<Function::kAdd> {
  static WS_DEVICE void apply(const Formula& formula, const float* in, float* out) {
    out[0] = fmaf(formula.scale, in[1], in[0]);
  }
};

struct Affine : Arity<Function::kAffine> {
  static WS_DEVICE void apply(const Formula& formula, const float* in, float* out) {
    out[0] = fmaf(formula.scale, in[0], formula.shift);
  }
};

template <class Act>
struct Activate : Arity<Function::kActivate> {
  static WS_DEVICE void apply(const Formula&, const float* in, float* out) {
    out[0] = Act::value(in[0]);
  }
};

template <class Act>
struct ActivateBackward : Arity<Function::kActivateBackward> {
  static WS_DEVICE void apply(const Formula&, const float* in, float* out) {
    out[0] = in[0] * Act::with_slope(in[1]).slope;
  }
};

template <class Act>
struct Gate : Arity<Function::kGate> {
  static WS_DEVICE void apply(const Formula&, const float* in, float* out) {
    out[0] = Act::value(in[0]) * in[1];
  }
};

template <class Act>
struct GateBackward : Arity<Function::kGateBackward> {
  static WS_DEVICE void apply(const Formula&, const float* in, float* out) {
    const ValueAndSlope act = Act::with_slope(in[1]);
    out[0] = in[0] * in[2] * act.slope;
    out[1] = in[0] * act.value;
    out[2] = act.value * in[2];
  }
};

// A maximum of NaN makes the whole row's gradient NaN, as in PyTorch.
struct ShareAmongMaxima : Arity<Function::kShareAmongMaxima> {
  static WS_DEVICE void apply(const Formula&, const float* in, float* out) {
    out[0] = isnan(in[1]) ? in[1] : in[2] * (in[0] == in[1] ? 1.0F : 0.0F);
  }
};

// One position, through the full index calculation of every input.
template <class T, class F>
WS_DEVICE void apply_at(const Problem& problem, int64_t position) {
  float in[F::kInputs];
  float out[F::kOutputs];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) {
    const StridedSource& input = problem.inputs[i];
    in[i] = to_float(static_cast<const T*>(input.data)[input.index(position)]);
  }
  F::apply(problem.formula, in, out);
#pragma unroll
  for (int i = 0; i < F::kOutputs; ++i) {
    if (F::writes(problem.outputs, i))
      static_cast<T*>(problem.outputs[i])[position] = from_float<T>(out[i]);
  }
}

// A pack of each input to a pack of each output.
template <class F, class T, int N>
WS_DEVICE void apply_to_packs(const Formula& formula, const Pack<T, N> (&inputs)[F::kInputs],
                              Pack<T, N> (&outputs)[F::kOutputs]) {
  float wide_in[F::kInputs][N];
  float wide_out[F::kOutputs][N];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) widen(inputs[i], wide_in[i]);
#pragma unroll
  for (int element = 0; element < N; ++element) {
    float in[F::kInputs];
    float out[F::kOutputs];
#pragma unroll
    for (int i = 0; i < F::kInputs; ++i) in[i] = wide_in[i][element];
    F::apply(formula, in, out);
#pragma unroll
    for (int i = 0; i < F::kOutputs; ++i) wide_out[i][element] = out[i];
  }
#pragma unroll
  for (int i = 0; i < F::kOutputs; ++i) outputs[i] = narrow<T>(wide_out[i]);
}

// Calls body(T{}, F{}) with the plan's element type and function.
template <class Body>
Status dispatch(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const Formula& formula = plan.problem.formula;
    const auto with_activation = [&](auto act) {
      using Act = decltype(act);
      switch (formula.function) {
        case Function::kActivate:
          return body(T{}, Activate<Act>{});
        case Function::kActivateBackward:
          return body(T{}, ActivateBackward<Act>{});
        case Function::kGate:
          return body(T{}, Gate<Act>{});
        default:
          return body(T{}, GateBackward<Act>{});
      }
    };
    if (formula.function == Function::kAdd) return body(T{}, Add{});
    if (formula.function == Function::kAffine) return body(T{}, Affine{});
    if (formula.function == Function::kShareAmongMaxima) return body(T{}, ShareAmongMaxima{});
    if (formula.activation == Activation::kSilu) return with_activation(Silu<T>{});
    if (formula.activation == Activation::kGelu) return with_activation(Gelu<T>{});
    if (formula.activation == Activation::kRelu) return with_activation(Relu{});
    return with_activation(GeluTanh<T>{});
  });
}

}  // namespace warpsmith::elementwise
