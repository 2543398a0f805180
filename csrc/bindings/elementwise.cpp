#include "bindings/elementwise.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/result_type.h>

#include "bindings/op.h"
#include "bindings/reduction.h"

namespace warpsmith::binding {

using elementwise::Formula;

std::optional<Activation> find_activation(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  return std::nullopt;
}

void run_elementwise(Call& call, const Formula& formula, Tensors inputs, Tensors outputs) {
  const Tensor& first = *outputs.begin();
  elementwise::Args args{formula};
  for (const Tensor& output : outputs) args.outputs.push_back(view_of(output));
  const Dims& sizes = args.outputs[0].sizes;

  Reorderer reorder(call, first);
  c10::SmallVector<Tensor, elementwise::kMaxInputs> ready;
  for (const Tensor& input : inputs) {
    ready.push_back(reorder(input.dtype() == first.dtype() ? input : input.to(first.dtype())));
    args.inputs.push_back(broadcast_view(view_of(ready.back()), sizes));
  }
  if (call.try_run(args, elementwise::kVariants)) return;
  for (int i = 0; i < args.inputs.size(); ++i) {
    ready[i] = at::empty_like(first).copy_(ready[i]);
    args.inputs[i] = view_of(ready[i]);
  }
  call.run(args, elementwise::kVariants);
}

namespace {

Formula formula_of(elementwise::Function function, Name activation) {
  return {function, find_activation(activation).value_or(Activation::kSilu)};
}

Name gelu_named(Name approximate) {
  return approximate == "none" ? "gelu" : approximate == "tanh" ? "gelu_tanh" : "";
}

const char* unary_refusal(const Tensor& input, Name activation = "silu") {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  return find_activation(activation) ? nullptr : kUnknownActivation;
}

const char* binary_refusal(const Tensor& a, const Tensor& b, Name activation = "silu") {
  if (a.device() != b.device()) return kDifferentDevices;
  if (!is_kernel_float(b.scalar_type())) return kNotKernelFloat;
  if (!can_broadcast(a.sym_sizes(), b.sym_sizes())) return "the shapes do not broadcast";
  return unary_refusal(a, activation);
}

Tensor empty_unary_output(const Tensor& input) {
  return empty_laid_out_like({input}, input.sizes(), input.scalar_type());
}

Tensor empty_binary_output(const Tensor& a, const Tensor& b) {
  const at::ScalarType dtype = a.dtype() == b.dtype() ? a.scalar_type() : at::result_type(a, b);
  return empty_laid_out_like({a, b}, at::infer_size_dimvector(a.sizes(), b.sizes()), dtype);
}

Tensor run_unary(Call& call, const Formula& formula, const Tensor& input) {
  Tensor output = empty_unary_output(input);
  run_elementwise(call, formula, {input}, {output});
  return output;
}

Tensor run_binary(Call& call, const Formula& formula, const Tensor& a, const Tensor& b) {
  Tensor output = empty_binary_output(a, b);
  run_elementwise(call, formula, {a, b}, {output});
  return output;
}

struct Scale : Op<Scale, Tensor(const Tensor&, const at::Scalar&)> {
  static constexpr const char* kName = "_scale_backward";
  static const char* refusal(const Tensor& grad, const at::Scalar& /*factor*/) {
    return unary_refusal(grad);
  }
  static Tensor run(Call& call, const Tensor& grad, const at::Scalar& factor) {
    return run_unary(
        call, {elementwise::Function::kAffine, {}, static_cast<float>(factor.toDouble())}, grad);
  }
};

struct Add : Op<Add, Tensor(const Tensor&, const Tensor&, const at::Scalar&)> {
  static constexpr const char* kName = "add";

  // As in PyTorch, a scalar on the CPU mixes with a tensor on any device.
  static bool is_number(const Tensor& input, const Tensor& other) {
    return other.is_cpu() && other.dim() == 0 && input.dim() > 0 && !other.is_complex() &&
           !other.requires_grad();
  }
  static const char* refusal(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    if (alpha.isComplex() || alpha.isBoolean()) return "alpha is not a real number";
    return is_number(input, other) ? unary_refusal(input) : binary_refusal(input, other);
  }
  static const char* slower(const Tensor& input, const Tensor& other, const at::Scalar& /*alpha*/) {
    const bool converts = input.dtype() != other.dtype() && !is_number(input, other);
    return converts ? "PyTorch adds tensors of two dtypes without first converting one" : nullptr;
  }
  static Tensor run(Call& call, const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    if (is_number(input, other)) {
      const auto shift = static_cast<float>(alpha.toDouble() * other.item().toDouble());
      return run_unary(call, {elementwise::Function::kAffine, {}, 1.0F, shift}, input);
    }
    return run_binary(call, {elementwise::Function::kAdd, {}, static_cast<float>(alpha.toDouble())},
                      input, other);
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& other, const at::Scalar& alpha) {
    context.saved_data["input"] = input.sym_sizes();
    context.saved_data["other"] = other.sym_sizes();
    context.saved_data["alpha"] = alpha;
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    Gradients gradients(2);
    if (context.needs_input_grad(0)) {
      gradients[0] = sum_to_sizes(grad, context.saved_data["input"].toSymIntVector());
    }
    if (context.needs_input_grad(1)) {
      gradients[1] = sum_to_sizes(grad, context.saved_data["other"].toSymIntVector());
      const at::Scalar alpha = context.saved_data["alpha"].toScalar();
      if (alpha.isSymbolic() || alpha.toDouble() != 1) {
        gradients[1] = Scale::call(gradients[1], alpha, saved_variant(context));
      }
    }
    return gradients;
  }
};

struct ActivationBackward : Op<ActivationBackward, Tensor(const Tensor&, const Tensor&, Name)> {
  static constexpr const char* kName = "_activation_backward";
  static const char* refusal(const Tensor& grad, const Tensor& input, Name activation) {
    return binary_refusal(input, grad, activation);
  }
  static Tensor run(Call& call, const Tensor& grad, const Tensor& input, Name activation) {
    Tensor output = empty_binary_output(input, grad);
    run_elementwise(call, formula_of(elementwise::Function::kActivateBackward, activation),
                    {grad, input}, {output});
    return output;
  }
};

struct GateBackward
    : Op<GateBackward, TensorPair(const Tensor&, const Tensor&, const Tensor&, Name)> {
  static constexpr const char* kName = "_gate_backward";
  static const char* refusal(const Tensor& grad, const Tensor& gate, const Tensor& up,
                             Name activation) {
    const char* reason = binary_refusal(grad, gate, activation);
    return reason != nullptr ? reason : binary_refusal(grad, up);
  }
  static TensorPair run(Call& call, const Tensor& grad, const Tensor& gate, const Tensor& up,
                        Name activation) {
    Tensor gate_grad = empty_laid_out_like({gate, up}, grad.sizes(), grad.scalar_type());
    Tensor up_grad = empty_laid_out_like({gate, up}, grad.sizes(), grad.scalar_type());
    TORCH_CHECK(at::is_expandable_to(gate.sizes(), grad.sizes()) &&
                    at::is_expandable_to(up.sizes(), grad.sizes()),
                "warpsmith._gate_backward: `grad` must have the output's shape");
    run_elementwise(call, formula_of(elementwise::Function::kGateBackward, activation),
                    {grad, gate, up}, {gate_grad, up_grad});
    return {gate_grad, up_grad};
  }
};

// The same, and the gate's value.
struct GateValueBackward
    : Op<GateValueBackward, TensorTriple(const Tensor&, const Tensor&, const Tensor&, Name)> {
  static constexpr const char* kName = "_gate_value_backward";
  static const char* refusal(const Tensor& grad, const Tensor& gate, const Tensor& up,
                             Name activation) {
    return GateBackward::refusal(grad, gate, up, activation);
  }
  static TensorTriple run(Call& call, const Tensor& grad, const Tensor& gate, const Tensor& up,
                          Name activation) {
    if (gate.sizes() != grad.sizes() || up.sizes() != grad.sizes()) throw Declined{kShapesDiffer};
    const auto allocate = [&] {
      return empty_laid_out_like({gate, up}, grad.sizes(), grad.scalar_type());
    };
    const Tensor results[] = {allocate(), allocate(), allocate()};
    run_elementwise(call, formula_of(elementwise::Function::kGateBackward, activation),
                    {grad, gate, up}, {results[0], results[1], results[2]});
    return {results[0], results[1], results[2]};
  }
};

// The activations differ only in how their arguments name one, which Self::activation says.
template <class Self, class... Options>
struct Activate : Op<Self, Tensor(const Tensor&, Options...)> {
  static const char* refusal(const Tensor& input, Options... options) {
    return unary_refusal(input, Self::activation(options...));
  }
  static Tensor run(Call& call, const Tensor& input, Options... options) {
    return run_unary(
        call, formula_of(elementwise::Function::kActivate, Self::activation(options...)), input);
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   Options... options) {
    context.save_for_backward({input});
    context.saved_data["activation"] = std::string(Self::activation(options...));
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    return {ActivationBackward::call(grad, context.get_saved_variables()[0],
                                     context.saved_data["activation"].toStringView(),
                                     saved_variant(context))};
  }
};

template <class Self, class... Options>
struct Gate : Op<Self, Tensor(const Tensor&, const Tensor&, Options...)> {
  static const char* refusal(const Tensor& gate, const Tensor& up, Options... options) {
    return binary_refusal(gate, up, Self::activation(options...));
  }
  static Tensor run(Call& call, const Tensor& gate, const Tensor& up, Options... options) {
    return run_binary(call, formula_of(elementwise::Function::kGate, Self::activation(options...)),
                      gate, up);
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& gate, const Tensor& up,
                   Options... options) {
    context.save_for_backward({gate, up});
    context.saved_data["activation"] = std::string(Self::activation(options...));
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    const auto [gate_grad, up_grad] =
        GateBackward::call(grad, saved[0], saved[1],
                           context.saved_data["activation"].toStringView(), saved_variant(context));
    return {sum_to_sizes(gate_grad, saved[0].sym_sizes()),
            sum_to_sizes(up_grad, saved[1].sym_sizes())};
  }
};

struct Silu : Activate<Silu> {
  static constexpr const char* kName = "silu";
  static Name activation() { return "silu"; }
};

struct Gelu : Activate<Gelu, Name> {
  static constexpr const char* kName = "gelu";
  static Name activation(Name approximate) { return gelu_named(approximate); }
};

struct SiluMul : Gate<SiluMul> {
  static constexpr const char* kName = "silu_mul";
  static Name activation() { return "silu"; }
};

struct GeluMul : Gate<GeluMul, Name> {
  static constexpr const char* kName = "gelu_mul";
  static Name activation(Name approximate) { return gelu_named(approximate); }
};

}  // namespace

Tensor activate(const Tensor& input, const Tensor& up, Name activation) {
  if (activation == "relu") return up.defined() ? input.relu().mul_(up) : input.relu();
  if (activation == "silu")
    return up.defined() ? SiluMul::call(input, up, std::nullopt) : Silu::call(input, std::nullopt);
  const Name approximate = activation == "gelu" ? "none" : "tanh";
  return up.defined() ? GeluMul::call(input, up, approximate, std::nullopt)
                      : Gelu::call(input, approximate, std::nullopt);
}

Tensor activation_gradient(const Tensor& grad, const Tensor& input, Name activation) {
  return ActivationBackward::call(grad, input, activation, std::nullopt);
}

TensorPair gate_gradients(const Tensor& grad, const Tensor& gate, const Tensor& up,
                          Name activation) {
  return GateBackward::call(grad, gate, up, activation, std::nullopt);
}

Tensor add_tensors(const Tensor& input, const Tensor& other) {
  return Add::call(input, other, 1, std::nullopt);
}

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Add, Silu, Gelu, SiluMul, GeluMul, Scale, ActivationBackward, GateBackward,
               GateValueBackward>(library);
}

}  // namespace warpsmith::binding
