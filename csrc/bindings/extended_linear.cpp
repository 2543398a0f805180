// A linear layer, or a gated pair, with a second product in the same sums. Its only caller,
// ops/_paired_products.py, has another way wherever this declines.
#include "bindings/elementwise.h"
#include "bindings/layout.h"
#include "bindings/product.h"
#include "kernels/matmul/matmul.h"

namespace warpsmith::binding {
namespace {

// A copy of a thin matrix, unless it has whole lines that run the same way as the model's.
Tensor oriented_as(const Tensor& thin, const Tensor& model) {
  if (model.stride(1) != 1) return thin.t().contiguous().t();
  return thin.stride(1) == 1 ? thin : thin.contiguous();
}

struct Layer {
  const Tensor& input;
  const Tensor& weight;
  const Tensor& thin_input;
  const Tensor& thin_weight;
  const OptionalTensor& bias;
  const OptionalTensor& residual;
  const OptionalTensor& up;
  const OptionalTensor& thin_up;
  std::optional<Name> activation;
  bool keep;

  const char* refusal() const {
    const auto given = [](const OptionalTensor& tensor) { return tensor.value_or(Tensor()); };
    for (const Product& product :
         {Product{input, weight, true, given(up), given(bias), given(residual), activation},
          Product{thin_input, thin_weight, true, given(thin_up)}}) {
      if (const char* reason = product.refusal()) return reason;
      if (product.input.dim() != 2 || product.other.dim() != 2) return kShapesDiffer;
    }
    if (thin_input.device() != input.device()) return kDifferentDevices;
    const std::array sizes{input.sym_size(0), weight.sym_size(0)};
    const bool fits = (!bias || may_equal(bias->sym_numel(), sizes[1])) &&
                      (!residual || may_equal(residual->sym_sizes(), sizes));
    return fits ? nullptr : kShapesDiffer;
  }

  TensorPair run(Call& call) const {
    if (!call.facts().has_hopper_kernels) throw Declined{"only Hopper's kernel extends a product"};
    const at::ScalarType dtype = input.scalar_type();
    const Tensor output = new_tensor({input.size(0), weight.size(0)}, dtype);
    const Tensor kept =
        keep ? new_tensor({up ? 2 : 1, input.size(0), weight.size(0)}, dtype) : nothing();
    const Tensor thin[] = {oriented_as(thin_input, input), oriented_as(thin_weight, weight),
                           thin_up ? oriented_as(*thin_up, weight) : Tensor()};
    const Tensor dense_bias = bias ? bias->contiguous() : Tensor();
    matmul::Args args{view_of(input), view_of(weight.t()), view_of(output)};
    args.extension = {view_of(thin[0]), view_of(thin[1].t())};
    if (up) args.up = view_of(up->t());
    if (thin_up) args.extension->up = view_of(thin[2].t());
    if (activation) args.activation = find_activation(*activation);
    if (bias) args.bias = dense_bias.const_data_ptr();
    if (residual) args.residual = laid_out_as(call, *residual, output).const_data_ptr();
    if (keep) args.kept = kept.data_ptr();
    call.run(args, matmul::kVariants);
    return {output, kept};
  }
};

struct ExtendedLinear
    : Op<ExtendedLinear,
         TensorPair(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                    const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                    const OptionalTensor&, std::optional<Name>, bool)> {
  static constexpr const char* kName = "_extended_linear";

  template <class... Arguments>
  static const char* shown_as(const Arguments&... arguments) {
    return Layer{arguments...}.up ? "gated_linear" : "linear";
  }
  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Layer{arguments...}.refusal();
  }
  template <class... Arguments>
  static TensorPair run(Call& call, const Arguments&... arguments) {
    return Layer{arguments...}.run(call);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<ExtendedLinear>(library);
}

}  // namespace warpsmith::binding
