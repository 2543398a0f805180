#include "bindings/layout.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "core/walk.h"
#include "kernels/transpose/transpose.h"

namespace warpsmith::binding {
namespace {

bool repeats_elements(const Tensor& tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) return true;
  }
  return false;
}

}  // namespace

bool may_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_TRUE(a.sym_eq(b));
}

bool may_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const auto& left, const auto& right) { return may_equal(left, right); });
}

bool can_broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const c10::SymInt& left = a[a.size() - back];
    const c10::SymInt& right = b[b.size() - back];
    if (!TORCH_GUARD_OR_TRUE(left.sym_eq(right).sym_or(left.sym_eq(1)).sym_or(right.sym_eq(1))))
      return false;
  }
  return true;
}

TensorView broadcast_view(const TensorView& view, const Dims& sizes) {
  if (view.sizes == sizes) return view;
  Dims strides = sizes;
  const int added = sizes.size() - view.rank();
  for (int dim = 0; dim < sizes.size(); ++dim) {
    const bool repeated = dim < added || view.sizes[dim - added] != sizes[dim];
    strides[dim] = repeated ? 0 : view.strides[dim - added];
  }
  return {view.data, view.dtype, sizes, strides};
}

Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype) {
  // In this mode at::empty also fills the memory.
  if (at::globalContext().deterministicAlgorithms())
    return at::empty(sizes, at::device(at::kCUDA).dtype(dtype));
  return at::detail::empty_generic(sizes, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype,
                                   std::nullopt);
}

Tensor empty_laid_out_like(Tensors models, at::IntArrayRef sizes, at::ScalarType dtype) {
  for (const Tensor& model : models) {
    if (model.sizes() != sizes || repeats_elements(model)) continue;
    if (model.is_contiguous()) break;
    at::DimVector strides(sizes.size());
    int64_t stride = 1;
    for (const int dim : memory_order(view_of(model))) {
      strides[dim] = stride;
      stride *= sizes[dim];
    }
    return at::empty_strided(sizes, strides, model.options().dtype(dtype));
  }
  return new_tensor(sizes, dtype);
}

Tensor Reorderer::operator()(const Tensor& input) {
  if (input.strides() == output_.strides() || input.sizes() != output_.sizes() ||
      !transpose::reads_against_the_grain(view_of(input), view_of(output_))) {
    return input;
  }
  const bool into_output = output_is_free_ && input.dtype() == output_.dtype();
  Tensor copy = into_output
                    ? output_
                    : at::empty_strided(output_.sizes(), output_.strides(), input.options());
  if (!call_.try_prepare(transpose::Args{view_of(input), view_of(copy)})) return input;
  output_is_free_ = output_is_free_ && !into_output;
  return copy;
}

RowParameter::RowParameter(const std::optional<Tensor>& tensor, at::ScalarType dtype) {
  if (!tensor) return;
  const bool is_readable = tensor->scalar_type() == dtype || tensor->scalar_type() == at::kFloat;
  tensor_ = (is_readable ? *tensor : tensor->to(at::kFloat)).contiguous();
}

rows::Parameter RowParameter::get() const {
  if (!tensor_.defined()) return {};
  return {tensor_.const_data_ptr(), tensor_.scalar_type() == at::kFloat};
}

}  // namespace warpsmith::binding
