// What the matrix ops share: running a product, and the products that make its gradients.
#pragma once

#include "bindings/op.h"

namespace warpsmith::binding {

bool tf32_is_allowed();

// `source` as a contiguous, aligned tensor like `model`: itself, or else a copy in `model`.
Tensor laid_out_as(Call& call, const Tensor& source, const Tensor& model);

// As torch.matmul(input, other), with the epilogue of kernels/matmul/matmul.h. Undefined tensors
// are absent.
struct Product {
  Tensor input;
  Tensor other;
  bool other_is_weight = false;  // [N, K], as is `up`
  Tensor up;
  Tensor bias;
  Tensor residual;
  std::optional<std::string_view> activation;

  const char* refusal() const;
  Tensor run(Call& call) const { return std::get<0>(run(call, false)); }
  // Also gives the activation's input, if asked. Gated, that is stacked on the other factor.
  std::tuple<Tensor, Tensor> run(Call& call, bool keep) const;
};

// left @ right + addend, for a gradient.
Tensor gradient_product(const Tensor& left, const Tensor& right, VariantName variant,
                        const OptionalTensor& addend = std::nullopt);

// The same, summed over the batches that a tensor of `sizes` was broadcast to. They join K, so that
// the whole sum is float32. Both operands have two dimensions or more.
Tensor gradient_product_to(c10::SymIntArrayRef sizes, Tensor left, Tensor right,
                           VariantName variant);

}  // namespace warpsmith::binding
