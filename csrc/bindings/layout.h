// Shapes and strides that several families share.
#pragma once

#include "bindings/call.h"
#include "kernels/rows/rows.h"

namespace warpsmith::binding {

using Tensors = std::initializer_list<std::reference_wrapper<const Tensor>>;

// Symbolic sizes count as fitting unless they are known not to.
bool may_equal(const c10::SymInt& a, const c10::SymInt& b);
bool may_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b);
bool can_broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// `view` seen with `sizes`, through strides of 0.
TensorView broadcast_view(const TensorView& view, const Dims& sizes);

// As at::empty, on the current GPU. It leaves out the dispatcher, as PyTorch's own ops do.
Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype);

// What an op returns in place of a result that is not wanted.
inline Tensor nothing() {
  return new_tensor({0}, at::kFloat);
}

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

// Runs a kernel that walks in the order of `output`, with `inputs` as args.inputs.
template <class Args, class Names>
void run_reordered(Call& call, Args& args, at::TensorList inputs, const Tensor& output,
                   const Names& names) {
  Reorderer reorder(call, output);
  c10::SmallVector<Tensor, rows::kMaxInputs> ready;
  for (const Tensor& input : inputs)
    args.inputs.push_back(view_of(ready.emplace_back(reorder(input))));
  if (call.try_run(args, names)) return;
  for (int i = 0; i < args.inputs.size(); ++i)
    args.inputs[i] = view_of(ready[i] = ready[i].contiguous());
  call.run(args, names);
}

// One number for each column, as the row kernels read it beside rows of `dtype`: the tensor itself,
// or a copy that this keeps alive.
class RowParameter {
 public:
  RowParameter(const std::optional<Tensor>& tensor, at::ScalarType dtype);
  rows::Parameter get() const;

 private:
  Tensor tensor_;
};

}  // namespace warpsmith::binding
