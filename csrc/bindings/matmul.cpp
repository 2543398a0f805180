#include "bindings/autocast.h"
#include "bindings/elementwise.h"
#include "bindings/product.h"
#include "bindings/reduction.h"

namespace warpsmith::binding {
namespace {

// An operand is needed only for the other's gradient.
Tensor if_needed_for(const Tensor& operand, const Tensor& other) {
  return other.requires_grad() ? operand : Tensor();
}

bool is_transposed(const Tensor& tensor) {
  return tensor.dim() > 1 && TORCH_GUARD_OR_FALSE(tensor.sym_stride(-2).sym_eq(1));
}

// What a gradient needs to know of the operand that it belongs to.
struct OperandShape {
  std::vector<c10::SymInt> sizes;
  bool transposed;

  static void save(Context& context, const std::string& name, const Tensor& operand) {
    context.saved_data[name] = operand.sym_sizes();
    context.saved_data[name + " is transposed"] = is_transposed(operand);
  }
  static OperandShape load(Context& context, const std::string& name) {
    return {context.saved_data[name].toSymIntVector(),
            context.saved_data[name + " is transposed"].toBool()};
  }

  // left @ right, laid out as the operand is, which spares autograd a copy.
  Tensor gradient(const Tensor& left, const Tensor& right, VariantName variant) const {
    if (sizes.size() == 1) {
      const std::array<c10::SymInt, 2> matrix{left.sym_size(-2), right.sym_size(-1)};
      return gradient_product_to(matrix, left, right, variant).view_symint(sizes);
    }
    if (!transposed) return gradient_product_to(sizes, left, right, variant);
    std::vector<c10::SymInt> swapped = sizes;
    std::swap(swapped.back(), swapped[swapped.size() - 2]);
    return gradient_product_to(swapped, right.mT(), left.mT(), variant).mT();
  }
};

// The gradients of input @ other or, for a weight, input @ other.T. Each needs the other operand.
Gradients product_gradients(Context& context, Tensor grad, const Tensor& input, const Tensor& other,
                            bool other_is_weight) {
  const OperandShape of_input = OperandShape::load(context, "input");
  const OperandShape of_other = OperandShape::load(context, "other");
  const VariantName variant = saved_variant(context);
  if (of_other.sizes.size() == 1) grad = grad.unsqueeze(-1);
  if (of_input.sizes.size() == 1) grad = grad.unsqueeze(-2);
  Gradients gradients(2);
  if (context.needs_input_grad(0)) {
    const Tensor rows_of_k = other.dim() == 1  ? other.unsqueeze(0)
                             : other_is_weight ? other
                                               : other.mT();
    gradients[0] = of_input.gradient(grad, rows_of_k, variant);
  }
  if (context.needs_input_grad(1)) {
    const Tensor rows = input.dim() == 1 ? input.unsqueeze(0) : input;
    gradients[1] = other_is_weight ? of_other.gradient(grad.mT(), rows, variant)
                                   : of_other.gradient(rows.mT(), grad, variant);
  }
  return gradients;
}

struct Matmul : Op<Matmul, Tensor(const Tensor&, const Tensor&)> {
  static constexpr const char* kName = "matmul";
  static const char* refusal(const Tensor& input, const Tensor& other) {
    return Product{input, other}.refusal();
  }
  static Tensor run(Call& call, const Tensor& input, const Tensor& other) {
    return Product{input, other}.run(call);
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& other) {
    context.save_for_backward({if_needed_for(input, other), if_needed_for(other, input)});
    OperandShape::save(context, "input", input);
    OperandShape::save(context, "other", other);
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    return product_gradients(context, grad, saved[0], saved[1], /*other_is_weight=*/false);
  }
  static Tensor on_autocast(const Tensor& input, const Tensor& other, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(other), variant);
  }
};

// `linear` and `gated_linear` each have a twin that also returns the activation's input, for the
// backward pass. Self::product says what the arguments mean.
template <class Self, class Result, class... Arguments>
struct Fused : Op<Self, Result(Arguments...)> {
  static const char* refusal(Arguments... arguments) {
    return Self::product(arguments...).refusal();
  }
  static Result run(Call& call, Arguments... arguments) {
    if constexpr (std::is_same_v<Result, Tensor>) {
      return Self::product(arguments...).run(call);
    } else {
      return Self::product(arguments...).run(call, /*keep=*/true);
    }
  }
};

template <class Self, class Result>
struct LinearForm : Fused<Self, Result, const Tensor&, const Tensor&, const OptionalTensor&,
                          OptionalName, const OptionalTensor&> {
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "linear";
  }
  static Product product(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         OptionalName activation, const OptionalTensor& residual) {
    return {input,     weight, true, {}, bias.value_or(Tensor()), residual.value_or(Tensor()),
            activation};
  }
};

struct LinearKeeping : LinearForm<LinearKeeping, TensorPair> {
  static constexpr const char* kName = "_linear_keeping";
  static constexpr bool kDifferentiable = false;
};

struct Linear : LinearForm<Linear, Tensor> {
  static constexpr const char* kName = "linear";

  static Tensor forward(Context& context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, OptionalName activation,
                        const OptionalTensor& residual, VariantName variant) {
    OperandShape::save(context, "input", input);
    OperandShape::save(context, "other", weight);
    if (bias) context.saved_data["bias"] = bias->sym_sizes();
    if (residual) context.saved_data["residual"] = residual->sym_sizes();
    if (!activation) {
      context.save_for_backward({if_needed_for(input, weight), if_needed_for(weight, input)});
      return call(input, weight, bias, activation, residual, variant);
    }
    auto [output, kept] = LinearKeeping::call(input, weight, bias, activation, residual, variant);
    context.saved_data["activation"] = std::string(*activation);
    context.save_for_backward({input, weight, bias.value_or(Tensor()), kept});
    return output;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    Tensor inner = grad;
    if (data.count("activation") != 0) {
      // The kept sums have no history, which a second derivative needs.
      const OptionalTensor bias = if_defined(saved[2]);
      const Tensor sums = c10::GradMode::is_enabled() ? call(saved[0], saved[1], bias, std::nullopt,
                                                             std::nullopt, std::nullopt)
                                                      : saved[3];
      inner = activation_gradient(grad, sums, data["activation"].toStringView());
    }
    Gradients gradients =
        product_gradients(context, inner, saved[0], saved[1], /*other_is_weight=*/true);
    gradients.resize(5);
    // Autograd numbers only the tensors that were given.
    size_t given = 2;
    if (data.count("bias") != 0 && context.needs_input_grad(given++)) {
      gradients[2] = sum_to_sizes(inner, data["bias"].toSymIntVector());
    }
    if (data.count("residual") != 0 && context.needs_input_grad(given)) {
      gradients[4] = sum_to_sizes(grad, data["residual"].toSymIntVector());
    }
    return gradients;
  }

  // Autocast leaves a sum to type promotion, so a float32 residual makes the result float32.
  static Tensor on_autocast(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                            OptionalName activation, const OptionalTensor& residual,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    const Tensor cast = autocast(input);
    const bool fuses = !residual || residual->dtype() == cast.dtype();
    const Tensor output = call(cast, autocast(weight), autocast(bias), activation,
                               fuses ? residual : std::nullopt, variant);
    return fuses ? output : add_tensors(output, *residual);
  }
};

template <class Self, class Result>
struct GatedForm : Fused<Self, Result, const Tensor&, const Tensor&, const Tensor&, Name> {
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "gated_linear";
  }
  static Product product(const Tensor& input, const Tensor& gate, const Tensor& up,
                         Name activation) {
    return {input, gate, true, up, {}, {}, activation};
  }
};

struct GatedKeeping : GatedForm<GatedKeeping, TensorPair> {
  static constexpr const char* kName = "_gated_linear_keeping";
  static constexpr bool kDifferentiable = false;
};

struct GatedLinear : GatedForm<GatedLinear, Tensor> {
  static constexpr const char* kName = "gated_linear";

  static Tensor forward(Context& context, const Tensor& input, const Tensor& gate, const Tensor& up,
                        Name activation, VariantName variant) {
    auto [output, kept] = GatedKeeping::call(input, gate, up, activation, variant);
    context.saved_data["activation"] = std::string(activation);
    context.save_for_backward({input, gate, up, kept});
    return output;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    const Tensor& input = saved[0];
    const VariantName variant = saved_variant(context);
    const auto sums = [&](int half) {
      if (!c10::GradMode::is_enabled()) return saved[3].select(0, half);
      return Linear::call(input, saved[1 + half], std::nullopt, std::nullopt, std::nullopt,
                          std::nullopt);
    };
    const auto [of_gate, of_up] =
        gate_gradients(grad, sums(0), sums(1), context.saved_data["activation"].toStringView());

    Gradients gradients(3);
    if (context.needs_input_grad(0)) {
      gradients[0] =
          gradient_product(of_up, saved[2], variant, gradient_product(of_gate, saved[1], variant));
    }
    const auto as_rows = [](const Tensor& tensor) {
      return tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor;
    };
    for (const int weight : {1, 2}) {
      if (!context.needs_input_grad(weight)) continue;
      gradients[weight] =
          gradient_product_to(saved[weight].sym_sizes(),
                              as_rows(weight == 1 ? of_gate : of_up).mT(), as_rows(input), variant);
    }
    return gradients;
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& gate, const Tensor& up,
                            Name activation, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(gate), autocast(up), activation, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Matmul, Linear, LinearKeeping, GatedLinear, GatedKeeping>(library);
  register_autocast<Matmul, Linear, GatedLinear>(library);
}

}  // namespace warpsmith::binding
