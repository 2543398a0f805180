#include "kernels/transpose/transpose.h"

#include "bindings/layout.h"
#include "bindings/op.h"

namespace warpsmith::binding {
namespace {

TensorView swapped_view(const Tensor& tensor, int64_t dim0, int64_t dim1) {
  TensorView view = view_of(tensor);
  const auto first = static_cast<int>(c10::maybe_wrap_dim(dim0, tensor.dim()));
  const auto second = static_cast<int>(c10::maybe_wrap_dim(dim1, tensor.dim()));
  std::swap(view.sizes[first], view.sizes[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

struct Transpose : Op<Transpose, Tensor(const Tensor&, int64_t, int64_t)> {
  static constexpr const char* kName = "transpose";
  static const char* refusal(const Tensor& input, int64_t dim0, int64_t dim1) {
    if (input.element_size() > 8 || input.is_quantized()) {
      return "the dtype is not a plain one of 1, 2, 4 or 8 bytes";
    }
    return is_valid_dim(input, dim0) && is_valid_dim(input, dim1) ? nullptr : kBadDim;
  }
  static Tensor run(Call& call, const Tensor& input, int64_t dim0, int64_t dim1) {
    const TensorView source = swapped_view(input, dim0, dim1);
    Tensor output =
        new_tensor(at::IntArrayRef(source.sizes.begin(), input.dim()), input.scalar_type());
    if (!call.try_run(transpose::Args{source, view_of(output)}, transpose::kVariants)) {
      const Tensor copy = input.contiguous();
      call.run(transpose::Args{swapped_view(copy, dim0, dim1), view_of(output)},
               transpose::kVariants);
    }
    return output;
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& /*input*/,
                   int64_t dim0, int64_t dim1) {
    context.saved_data["dim0"] = dim0;
    context.saved_data["dim1"] = dim1;
  }
  // The gradient lies differently, so the forward's variant may not fit it.
  static Gradients backward(Context& context, const Tensor& grad) {
    return {call(grad, context.saved_data["dim0"].toInt(), context.saved_data["dim1"].toInt(),
                 std::nullopt)};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Transpose>(library);
}

}  // namespace warpsmith::binding
