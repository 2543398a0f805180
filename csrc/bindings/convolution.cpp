#include "kernels/convolution/convolution.h"

#include <ATen/ops/empty.h>

#include "bindings/autocast.h"
#include "bindings/layout.h"
#include "bindings/op.h"
#include "bindings/reduction.h"

namespace warpsmith::binding {
namespace {

using convolution::Pass;

// Each list has one number for both axes, or one for each.
struct Geometry {
  Ints stride;
  Ints padding;
  Ints dilation;
  int64_t groups;

  bool is_valid() const {
    const auto fits = [](Ints values, int64_t least) {
      return (values.size() == 1 || values.size() == 2) && values.front() >= least &&
             values.back() >= least;
    };
    return fits(stride, 1) && fits(padding, 0) && fits(dilation, 1) && groups >= 1;
  }
};

const char* refusal_of(const Tensor& input, const Tensor& weight, const Geometry& geometry,
                       const OptionalTensor& third) {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  for (const Tensor& other : {weight, third.value_or(weight)}) {
    if (other.device() != input.device() || other.dtype() != input.dtype())
      return "the tensors differ in device or dtype";
  }
  const bool fits =
      (input.dim() == 3 || input.dim() == 4) && weight.dim() == 4 && geometry.is_valid();
  return fits ? nullptr : "the ranks, stride, padding, dilation or groups are out of range";
}

TensorView as_batch(const Tensor& images) {
  TensorView view = view_of(images);
  if (view.rank() != 3) return view;
  return broadcast_view(view, {1, view.sizes[0], view.sizes[1], view.sizes[2]});
}

// As _is_channels_last in ops/convolution.py.
bool is_channels_last(const Tensor& tensor) {
  return tensor.dim() == 4 && tensor.size(1) > 1 && tensor.stride(1) == 1 &&
         !tensor.is_contiguous();
}

Tensor empty_images(Ints sizes, const Tensor& input, const Tensor& weight) {
  if (sizes.size() == 4 && (is_channels_last(input) || is_channels_last(weight)))
    return at::empty(sizes, input.options(), at::MemoryFormat::ChannelsLast);
  return new_tensor(sizes, input.scalar_type());
}

void run_pass(Call& call, Pass pass, const Tensor& input, const Tensor& weight,
              const Tensor& output, const Geometry& geometry, const void* bias = nullptr) {
  const auto pair = [](Ints values) { return convolution::Pair{values.front(), values.back()}; };
  const Tensor dense_weight = weight.contiguous();
  const convolution::Args args{as_batch(input),
                               view_of(dense_weight),
                               as_batch(output),
                               bias,
                               pair(geometry.stride),
                               pair(geometry.padding),
                               pair(geometry.dilation),
                               geometry.groups,
                               pass};
  if (const char* reason = call.slower(args, convolution::slower_than_cudnn))
    throw Declined{reason};
  call.run(args, convolution::kVariants);
}

template <class Self>
struct GradientOf
    : Op<Self, Tensor(const Tensor&, const Tensor&, const Tensor&, Ints, Ints, Ints, int64_t)> {
  static const char* refusal(const Tensor& grad, const Tensor& input, const Tensor& weight,
                             Ints stride, Ints padding, Ints dilation, int64_t groups) {
    return refusal_of(input, weight, {stride, padding, dilation, groups}, grad);
  }
  static Tensor run(Call& call, const Tensor& grad, const Tensor& input, const Tensor& weight,
                    Ints stride, Ints padding, Ints dilation, int64_t groups) {
    constexpr bool kOfInput = Self::kPass == Pass::kInputGradient;
    Tensor result = kOfInput ? empty_images(input.sizes(), input, weight)
                             : new_tensor(weight.sizes(), weight.scalar_type());
    run_pass(call, Self::kPass, kOfInput ? result : input, kOfInput ? weight : result, grad,
             {stride, padding, dilation, groups});
    return result;
  }
};

struct InputGradient : GradientOf<InputGradient> {
  static constexpr const char* kName = "_conv2d_input_backward";
  static constexpr Pass kPass = Pass::kInputGradient;
};

struct WeightGradient : GradientOf<WeightGradient> {
  static constexpr const char* kName = "_conv2d_weight_backward";
  static constexpr Pass kPass = Pass::kWeightGradient;
};

struct Conv2d : Op<Conv2d, Tensor(const Tensor&, const Tensor&, const OptionalTensor&, Ints, Ints,
                                  Ints, int64_t)> {
  static constexpr const char* kName = "conv2d";

  static const char* refusal(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                             Ints stride, Ints padding, Ints dilation, int64_t groups) {
    return refusal_of(input, weight, {stride, padding, dilation, groups}, bias);
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& weight,
                    const OptionalTensor& bias, Ints stride, Ints padding, Ints dilation,
                    int64_t groups) {
    if (bias && bias->sizes() != weight.sizes().slice(0, 1))
      throw Declined{"the bias is not one number a channel"};
    if (input.numel() == 0 && (input.dim() == 3 || input.size(0) > 0))
      throw Declined{"the images are empty"};
    at::DimVector sizes(input.sizes().slice(0, input.dim() - 3));
    sizes.append({weight.size(0),
                  convolution::output_size(input.size(-2), weight.size(2), stride.front(),
                                           padding.front(), dilation.front()),
                  convolution::output_size(input.size(-1), weight.size(3), stride.back(),
                                           padding.back(), dilation.back())});
    Tensor output = empty_images(sizes, input, weight);
    const Tensor dense_bias = bias ? bias->contiguous() : Tensor();
    run_pass(call, Pass::kOutput, input, weight, output, {stride, padding, dilation, groups},
             bias ? dense_bias.const_data_ptr() : nullptr);
    return output;
  }

  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& weight, const OptionalTensor& bias, Ints stride, Ints padding,
                   Ints dilation, int64_t groups) {
    context.save_for_backward({input, weight});
    auto& data = context.saved_data;
    data["has_bias"] = bias.has_value();
    data["stride"] = stride;
    data["padding"] = padding;
    data["dilation"] = dilation;
    data["groups"] = groups;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    const auto gradient = [&](auto op) {
      return op(grad, saved[0], saved[1], data["stride"].toIntVector(),
                data["padding"].toIntVector(), data["dilation"].toIntVector(),
                data["groups"].toInt(), saved_variant(context));
    };
    Gradients gradients(3);
    if (context.needs_input_grad(0)) gradients[0] = gradient(InputGradient::call);
    if (context.needs_input_grad(1)) gradients[1] = gradient(WeightGradient::call);
    if (data["has_bias"].toBool() && context.needs_input_grad(2)) {
      const std::array<c10::SymInt, 3> column{saved[1].sym_size(0), 1, 1};
      gradients[2] = sum_to_sizes(grad, column).flatten();
    }
    return gradients;
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                            Ints stride, Ints padding, Ints dilation, int64_t groups,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(weight), autocast(bias), stride, padding, dilation,
                groups, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Conv2d, InputGradient, WeightGradient>(library);
  register_autocast<Conv2d>(library);
}

}  // namespace warpsmith::binding
