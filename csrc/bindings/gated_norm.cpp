#include "kernels/linear_attention/gated_norm.h"

#include <limits>

#include "bindings/reduction.h"
#include "bindings/sequences.h"

namespace warpsmith::binding {
namespace {

using Epsilon = std::optional<double>;

const char* gated_norm_refusal(const Tensor& input, const Tensor& gate, const Tensor& weight,
                               Name activation) {
  for (const Tensor* tensor : {&input, &gate, &weight}) {
    if (const char* reason = refusal_beside(input, *tensor)) return reason;
  }
  if (gate.dtype() != input.dtype()) return "the input and the gate have different dtypes";
  if (activation != "silu" && activation != "sigmoid") return "the activation is unknown";
  const bool fits = input.dim() > 0 && may_equal(input.sym_sizes(), gate.sym_sizes()) &&
                    may_equal(weight.sym_sizes(), {input.sym_size(-1)});
  return fits ? nullptr : kShapesDiffer;
}

Tensor rows_in_vectors(const Tensor& tensor) {
  return in_vectors(tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2));
}

// A call on rows.
struct GatedRows {
  GatedRows(const Tensor& any_input, const Tensor& any_gate, const Tensor& any_weight)
      : input(rows_in_vectors(any_input)),
        gate(rows_in_vectors(any_gate)),
        weight(any_weight.contiguous()) {}

  linear_attention::NormArgs args(Epsilon epsilon, Name activation, const Tensor& output) const {
    return {view_of(input),
            view_of(gate),
            view_of(weight),
            static_cast<float>(epsilon.value_or(std::numeric_limits<float>::epsilon())),
            activation == "silu",
            data_or_null(output)};
  }

  Tensor input;
  Tensor gate;
  Tensor weight;
};

struct GatedNormBackward
    : Op<GatedNormBackward,
         TensorTriple(const Tensor&, const Tensor&, const Tensor&, const Tensor&, Epsilon, Name)> {
  static constexpr const char* kName = "_gated_rms_norm_backward";

  static const char* refusal(const Tensor& grad, const Tensor& input, const Tensor& gate,
                             const Tensor& weight, Epsilon /*epsilon*/, Name activation) {
    if (const char* reason = gated_norm_refusal(input, grad, weight, activation)) return reason;
    return gated_norm_refusal(input, gate, weight, activation);
  }

  static TensorTriple run(Call& call, const Tensor& grad, const Tensor& input, const Tensor& gate,
                          const Tensor& weight, Epsilon epsilon, Name activation) {
    const GatedRows rows(input, gate, weight);
    const Tensor of_output = rows_in_vectors(grad);
    const Tensor of_input = new_like(input);
    const Tensor of_gate = new_like(gate);
    const int64_t width = weight.size(0);
    const Tensor parts =
        new_tensor({linear_attention::weight_parts(of_output.size(0), width, call.facts()), width},
                   at::kFloat);
    linear_attention::NormArgs args = rows.args(epsilon, activation, of_input);
    args.of_output = view_of(of_output);
    args.of_gate = data_or_null(of_gate);
    args.of_weight = data_or_null<float>(parts);
    call.run(args, linear_attention::kPackVariants);
    return {of_input, of_gate, sum_to_sizes(parts, {width}).to(weight.scalar_type())};
  }
};

struct GatedNorm
    : Op<GatedNorm, Tensor(const Tensor&, const Tensor&, const Tensor&, Epsilon, Name)> {
  static constexpr const char* kName = "gated_rms_norm";

  static const char* refusal(const Tensor& input, const Tensor& gate, const Tensor& weight,
                             Epsilon /*epsilon*/, Name activation) {
    return gated_norm_refusal(input, gate, weight, activation);
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& gate, const Tensor& weight,
                    Epsilon epsilon, Name activation) {
    const GatedRows rows(input, gate, weight);
    const Tensor output = new_like(input);
    call.run(rows.args(epsilon, activation, output), linear_attention::kPackVariants);
    return output;
  }

  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& gate, const Tensor& weight, Epsilon epsilon, Name activation) {
    context.save_for_backward({input, gate, weight});
    context.saved_data["epsilon"] = epsilon;
    context.saved_data["activation"] = activation;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    const auto [of_input, of_gate, of_weight] = GatedNormBackward::call(
        grad, saved[0], saved[1], saved[2], data["epsilon"].toOptional<double>(),
        data["activation"].toStringView(), saved_variant(context));
    return {of_input, of_gate, of_weight};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<GatedNorm, GatedNormBackward>(library);
}

}  // namespace warpsmith::binding
