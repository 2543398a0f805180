// Shapes and strides that several families share.
#pragma once

#include "bindings/call.h"

namespace warpsmith::binding {

using Tensors = std::initializer_list<std::reference_wrapper<const Tensor>>;

// Symbolic sizes count as fitting unless they are known not to.
bool can_broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// `view` seen with `sizes`, through strides of 0.
TensorView broadcast_view(const TensorView& view, const Dims& sizes);

// As at::empty, on the current GPU. It leaves out the dispatcher, as PyTorch's own ops do.
Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype);

// Dense, with its dimensions in the order of the first of `models` that has all of `sizes` and
// repeats nothing; contiguous if none does. Python's `layout_like` must give the same strides.
Tensor empty_laid_out_like(Tensors models, at::IntArrayRef sizes, at::ScalarType dtype);

// Replaces the inputs of a kernel that walks in the order of `output` with reordered copies, where
// reading them in place would be slower. The first copy goes into `output` itself.
class Reorderer {
 public:
  Reorderer(Call& call, const Tensor& output) : call_(call), output_(output) {}
  Tensor operator()(const Tensor& input);

 private:
  Call& call_;
  const Tensor& output_;
  bool output_is_free_ = true;
};

}  // namespace warpsmith::binding
