#include "kernels/experts/stack.h"

#include "kernels/projection/weights.h"

namespace warpsmith::experts {
namespace {

std::optional<TensorView> merged(const TensorView& view) {
  if (view.rank() != 3) return std::nullopt;
  if (view.sizes[0] > 1 && view.strides[0] != view.sizes[1] * view.strides[1]) return std::nullopt;
  return TensorView{view.data,
                    view.dtype,
                    {view.sizes[0] * view.sizes[1], view.sizes[2]},
                    {view.strides[1], view.strides[2]}};
}

}  // namespace

std::optional<projection::Weight> as_matrix(const Stack& stack) {
  const auto values = merged(stack.values);
  const auto groups = stack.is_quantized() ? merged(stack.groups) : TensorView();
  if (!values || !groups) return std::nullopt;
  return projection::Weight{*values, *groups};
}

const char* stack_refusal(const Stack& stack, DType dtype, int64_t depth) {
  const TensorView& values = stack.values;
  if (values.rank() != 3) return "the weight is not a stack of matrices";
  if (larger(values.sizes[0] * values.sizes[1], depth) > projection::kLargest)
    return "the experts have more than 2^28 rows or columns";
  if (!stack.is_quantized()) {
    return values.dtype == dtype && values.sizes[2] == depth
               ? nullptr
               : "the weight does not have the input's dtype and length";
  }
  const auto matrix = as_matrix(stack);
  return matrix ? projection::weight_refusal(*matrix, stack.format, depth)
                : "the codes are not contiguous";
}

}  // namespace warpsmith::experts
