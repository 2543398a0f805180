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

// In place of an activation, which the kernel then reads from the formula. Where addressing is most
// of a kernel's code, one kernel for all four saves most of their time to compile.
struct AnyActivation {};

// Calls body with the function itself.
template <class T, class F, class Body>
WS_DEVICE void resolve(F function, const Formula&, Body body) {
  body(function);
}

template <class T, template <class> class F, class Body>
WS_DEVICE void resolve(F<AnyActivation>, const Formula& formula, Body body) {
  with_activation<T>(formula.activation, [&](auto act) { body(F<decltype(act)>{}); });
}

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
  resolve<T>(F{}, problem.formula,
             [&](auto function) { function.apply(problem.formula, in, out); });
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

template <class T, class Act, class Body>
Status dispatch_function(const Formula& formula, Body& body) {
  switch (formula.function) {
    case Function::kAdd:
      return body(T{}, Add{});
    case Function::kAffine:
      return body(T{}, Affine{});
    case Function::kShareAmongMaxima:
      return body(T{}, ShareAmongMaxima{});
    case Function::kActivate:
      return body(T{}, Activate<Act>{});
    case Function::kActivateBackward:
      return body(T{}, ActivateBackward<Act>{});
    case Function::kGate:
      return body(T{}, Gate<Act>{});
    default:
      return body(T{}, GateBackward<Act>{});
  }
}

// Calls body(T{}, F{}) with the plan's element type and function, of AnyActivation.
template <class Body>
Status dispatch(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return dispatch_function<typename decltype(tag)::Type, AnyActivation>(plan.problem.formula,
                                                                          body);
  });
}

// The same with the activation itself.
template <class Body>
Status dispatch_with_activation(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const Formula& formula = plan.problem.formula;
    switch (formula.activation) {
      case Activation::kSilu:
        return dispatch_function<T, Silu<T>>(formula, body);
      case Activation::kGelu:
        return dispatch_function<T, Gelu<T>>(formula, body);
      case Activation::kGeluTanh:
        return dispatch_function<T, GeluTanh<T>>(formula, body);
      default:
        return dispatch_function<T, Relu>(formula, body);
    }
  });
}

}  // namespace warpsmith::elementwise
