#include "bindings/product.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/relu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "bindings/elementwise.h"
#include "kernels/matmul/matmul.h"
#include "kernels/transpose/transpose.h"

namespace warpsmith::binding {
namespace {

template <class Sizes>
Sizes batch_of(Sizes sizes) {
  return sizes.slice(0, std::max<size_t>(sizes.size(), 2) - 2);
}

// A vector is one row on the left and one column on the right, which the output then lacks.
TensorView as_matrices(const Tensor& tensor, bool swapped, Dims sizes) {
  TensorView view = view_of(tensor);
  if (view.rank() == 1) view = {view.data, view.dtype, {1, view.sizes[0]}, {0, view.strides[0]}};
  const int last = view.rank() - 1;
  if (swapped) {
    std::swap(view.sizes[last - 1], view.sizes[last]);
    std::swap(view.strides[last - 1], view.strides[last]);
  }
  sizes.push_back(view.sizes[last - 1]);
  sizes.push_back(view.sizes[last]);
  return broadcast_view(view, sizes);
}

Tensor with_every_batch(const Tensor& tensor, at::DimVector batch) {
  if (tensor.dim() <= 2) return tensor;
  batch.append({tensor.size(-2), tensor.size(-1)});
  return tensor.expand(batch).contiguous();
}

struct MatmulBackward
    : Op<MatmulBackward, Tensor(const Tensor&, const Tensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "_matmul_backward";
  static Product product(const Tensor& left, const Tensor& right, const OptionalTensor& addend) {
    return {left, right, false, {}, {}, addend.value_or(Tensor())};
  }
  static const char* refusal(const Tensor& left, const Tensor& right,
                             const OptionalTensor& addend) {
    return product(left, right, addend).refusal();
  }
  static Tensor run(Call& call, const Tensor& left, const Tensor& right,
                    const OptionalTensor& addend) {
    return product(left, right, addend).run(call);
  }
};

Tensor activated(const Tensor& sums, Activation activation) {
  if (activation == Activation::kRelu) return at::relu(sums);
  if (activation == Activation::kSilu) return at::silu(sums);
  return at::gelu(sums, activation == Activation::kGelu ? "none" : "tanh");
}

// The reference again, since a detour through Python would take longer than many products do.
TensorPair by_pytorch(const Product& product, bool keep) {
  Tensor sums = (product.other_is_weight ? at::linear(product.input, product.other, product.bias)
                                         : at::matmul(product.input, product.other))
                    .contiguous();
  const auto activation = product.activation ? find_activation(*product.activation) : std::nullopt;
  Tensor output = activation ? activated(sums, *activation) : keep ? sums.clone() : sums;
  if (product.up.defined()) {
    const Tensor factor = at::linear(product.input, product.up);
    output.mul_(factor);
    if (keep) sums = at::stack({sums, factor});
  }
  if (product.residual.defined()) output.add_(product.residual);
  return {output, keep ? sums : Tensor()};
}

}  // namespace

Tensor laid_out_as(Call& call, const Tensor& source, const Tensor& model) {
  if (source.sizes() == model.sizes() && source.is_contiguous() &&
      is_aligned(source.const_data_ptr(), kVectorBytes)) {
    return source;
  }
  const TensorView target = view_of(model);
  if (!call.try_prepare(transpose::Args{broadcast_view(view_of(source), target.sizes), target}))
    model.copy_(source);
  return model;
}

bool tf32_is_allowed() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

const char* Product::refusal() const {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  if (activation && !find_activation(*activation)) return kUnknownActivation;
  for (const Tensor* tensor : {&other, &up, &bias, &residual}) {
    if (!tensor->defined()) continue;
    if (tensor->device() != input.device()) return kDifferentDevices;
    if (tensor->dtype() != input.dtype()) return "the tensors have different dtypes";
  }
  if (input.dim() == 0 || other.dim() == 0 || (other_is_weight && other.dim() > 2))
    return kShapesDiffer;
  const bool ends_with_k = other_is_weight || other.dim() == 1;
  if (!may_equal(input.sym_size(-1), other.sym_size(ends_with_k ? -1 : -2)) ||
      !can_broadcast(batch_of(input.sym_sizes()), batch_of(other.sym_sizes()))) {
    return kShapesDiffer;
  }
  if (up.defined() &&
      (other.dim() != 2 || up.dim() != 2 || !may_equal(up.sym_size(0), other.sym_size(0)) ||
       !may_equal(up.sym_size(1), other.sym_size(1)))) {
    return kShapesDiffer;
  }
  if (bias.defined() && (bias.dim() > 1 || other.dim() != 2))
    return "the bias is not one number a column";
  return nullptr;
}

std::tuple<Tensor, Tensor> Product::run(Call& call, bool keep) const {
  const at::DimVector batch =
      at::infer_size_dimvector(batch_of(input.sizes()), batch_of(other.sizes()));
  const int64_t rows = input.dim() == 1 ? 1 : input.size(-2);
  const int64_t columns = other.dim() == 1 ? 1 : other.size(other_is_weight ? 0 : -1);
  at::DimVector sizes = batch;
  if (input.dim() > 1) sizes.push_back(rows);
  if (other.dim() > 1) sizes.push_back(columns);
  if ((bias.defined() && !at::is_expandable_to(bias.sizes(), {columns})) ||
      (residual.defined() && !at::is_expandable_to(residual.sizes(), sizes))) {
    throw Declined{"the bias or the residual does not broadcast to the output"};
  }

  Tensor output = new_tensor(sizes, input.scalar_type());
  if (up.defined()) sizes.insert(sizes.begin(), 2);
  Tensor kept = keep ? new_tensor(sizes, input.scalar_type()) : Tensor();
  const Tensor dense_bias =
      !bias.defined() || (bias.numel() == columns && bias.is_contiguous())
          ? bias
          : laid_out_as(call, bias, new_tensor({columns}, input.scalar_type()));

  const Dims batches(batch.begin(), batch.end());
  Dims matrices = batches;
  matrices.push_back(rows);
  matrices.push_back(columns);
  const bool swapped = other_is_weight || other.dim() == 1;
  matmul::Args args{as_matrices(input, false, batches), as_matrices(other, swapped, batches)};
  args.output = TensorView::contiguous(output.data_ptr(), args.a.dtype, matrices);
  if (up.defined()) args.up = as_matrices(up, swapped, batches);
  if (activation) args.activation = find_activation(*activation);
  if (bias.defined()) args.bias = dense_bias.const_data_ptr();
  if (residual.defined()) args.residual = args.output.data;  // until it is known that we run
  if (keep) args.kept = kept.data_ptr();
  args.allow_tf32 = input.scalar_type() == at::kFloat && tf32_is_allowed();
  if (const char* reason = call.slower(args, matmul::slower_than_cublas)) {
    if (Call::is_watched() && !call.has_reported()) throw Declined{reason};
    output.reset();
    kept.reset();
    return by_pytorch(*this, keep);
  }
  if (residual.defined()) args.residual = laid_out_as(call, residual, output).const_data_ptr();
  if (call.try_run(args, matmul::kVariants)) return {output, kept};

  const Tensor left = with_every_batch(input, batch);
  const Tensor right = with_every_batch(other, batch);
  args.a = as_matrices(left, false, batches);
  args.b = as_matrices(right, swapped, batches);
  call.run(args, matmul::kVariants);
  return {output, kept};
}

Tensor gradient_product(const Tensor& left, const Tensor& right, VariantName variant,
                        const OptionalTensor& addend) {
  return MatmulBackward::call(left, right, addend, variant);
}

Tensor gradient_product_to(c10::SymIntArrayRef sizes, Tensor left, Tensor right,
                           VariantName variant) {
  while (left.dim() < right.dim()) left = left.unsqueeze(0);
  while (right.dim() < left.dim()) right = right.unsqueeze(0);
  const int64_t batch_rank = left.dim() - 2;
  const int64_t added = left.dim() - static_cast<int64_t>(sizes.size());
  at::DimVector kept;
  at::DimVector summed;
  for (int64_t dim = 0; dim < batch_rank; ++dim) {
    const bool is_summed = dim < added || TORCH_GUARD_OR_FALSE(sizes[dim - added].sym_eq(1));
    (is_summed ? summed : kept).push_back(dim);
  }
  if (summed.empty()) return gradient_product(left, right, variant);

  // [kept, rows, summed, K] and [kept, summed, K, columns]
  at::DimVector left_order = kept;
  left_order.push_back(batch_rank);
  left_order.append(summed);
  left_order.push_back(batch_rank + 1);
  at::DimVector right_order = kept;
  right_order.append(summed);
  right_order.append({batch_rank, batch_rank + 1});
  const auto first = static_cast<int64_t>(kept.size());
  return gradient_product(left.permute(left_order).flatten(first + 1, -1),
                          right.permute(right_order).flatten(first, -2), variant)
      .view_symint(sizes);
}

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<MatmulBackward>(library);
}

}  // namespace warpsmith::binding
