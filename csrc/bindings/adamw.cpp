#include "kernels/adamw/adamw.h"

#include "bindings/layout.h"
#include "bindings/op.h"
#include "kernels/adamw/gradient_norm.h"

namespace warpsmith::binding {
namespace {

using at::TensorList;

// As the kernel walks through memory, it must meet the same elements in both.
bool lies_like(const Tensor& tensor, const Tensor& weights) {
  if (tensor.sym_sizes() != weights.sym_sizes()) return false;
  for (int64_t dim = 0; dim < tensor.dim() && weights.sym_numel() > 0; ++dim) {
    if (tensor.sym_size(dim) > 1 && tensor.sym_stride(dim) != weights.sym_stride(dim)) return false;
  }
  return true;
}

bool is_array(const Tensor& tensor, at::ScalarType dtype, const c10::SymInt& count) {
  return tensor.scalar_type() == dtype && tensor.is_contiguous() && tensor.sym_numel() == count;
}

// The lists have an entry for each parameter. `scales` is empty unless the moments are codes.
struct AdamW
    : Op<AdamW, void(TensorList, TensorList, TensorList, TensorList, TensorList, TensorList, Ints,
                     const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, double,
                     double, double, double, double, bool)> {
  static constexpr const char* kName = "_adamw";
  static constexpr bool kDifferentiable = false;

  template <class... Numbers>
  static const char* refusal(TensorList weights, TensorList gradients, TensorList firsts,
                             TensorList seconds, TensorList scales, TensorList steps, Ints places,
                             const OptionalTensor& lr_factor, const OptionalTensor& gradient_factor,
                             const OptionalTensor& skips, Numbers... /*numbers*/) {
    const size_t count = weights.size();
    if (count == 0 || gradients.size() != count || firsts.size() != count ||
        seconds.size() != count || steps.size() != count || places.size() != count ||
        (!scales.empty() && scales.size() != count))
      return kShapesDiffer;
    const Tensor& model = weights[0];
    if (!is_kernel_float(model.scalar_type())) return kNotKernelFloat;
    for (const TensorList list : {weights, gradients, firsts, seconds, scales, steps}) {
      for (const Tensor& tensor : list) {
        if (tensor.device() != model.device()) return kDifferentDevices;
        if (tensor.dtype() != list[0].dtype()) return "the tensors of a list have different dtypes";
      }
    }
    for (const OptionalTensor& number : {lr_factor, gradient_factor, skips}) {
      if (number && (number->device() != model.device() || !is_array(*number, at::kFloat, 1)))
        return "a number is not one float32 on the weights' device";
    }
    if (gradients[0].dtype() != model.dtype()) return "the gradients' dtype is not the weights'";
    if (scales.empty() &&
        (!is_kernel_float(firsts[0].scalar_type()) || seconds[0].dtype() != firsts[0].dtype()))
      return "the moments are not of one floating dtype";
    for (size_t i = 0; i < count; ++i) {
      const c10::SymInt blocks =
          (weights[i].sym_numel() + (adamw::kBlockLength - 1)) / adamw::kBlockLength;
      const bool has_moments =
          scales.empty() ? lies_like(firsts[i], weights[i]) && lies_like(seconds[i], weights[i])
                         : is_array(firsts[i], at::kChar, blocks * adamw::kBlockLength) &&
                               is_array(seconds[i], at::kByte, blocks * adamw::kBlockLength) &&
                               is_array(scales[i], at::kFloat, blocks * 2);
      if (!weights[i].is_non_overlapping_and_dense() || !has_moments ||
          !is_array(steps[i], at::kFloat, 1) || gradients[i].sym_sizes() != weights[i].sym_sizes())
        return "a parameter has gaps in memory, or its state is laid out in another way";
    }
    return nullptr;
  }

  static void run(Call& call, TensorList weights, TensorList gradients, TensorList firsts,
                  TensorList seconds, TensorList scales, TensorList steps, Ints places,
                  const OptionalTensor& lr_factor, const OptionalTensor& gradient_factor,
                  const OptionalTensor& skips, double lr, double beta1, double beta2, double eps,
                  double weight_decay, bool stochastic_rounding) {
    const auto number = [](const OptionalTensor& tensor) {
      return tensor ? tensor->const_data_ptr<float>() : nullptr;
    };
    adamw::Args args{dtype_of(weights[0].scalar_type()),
                     dtype_of(firsts[0].scalar_type()),
                     {},
                     {lr, beta1, beta2, eps, weight_decay, stochastic_rounding, number(lr_factor),
                      number(gradient_factor), number(skips)}};
    std::vector<Tensor> reordered;
    for (size_t i = 0; i < weights.size(); ++i) {
      const Tensor& gradient =
          lies_like(gradients[i], weights[i])
              ? gradients[i]
              : reordered.emplace_back(
                    weights[i]
                        .new_empty_strided(weights[i].sizes(), weights[i].strides())
                        .copy_(gradients[i]));
      args.parameters.push_back({weights[i].mutable_data_ptr(), gradient.const_data_ptr(),
                                 firsts[i].mutable_data_ptr(), seconds[i].mutable_data_ptr(),
                                 scales.empty() ? nullptr : scales[i].mutable_data_ptr<float>(),
                                 steps[i].const_data_ptr<float>(), weights[i].numel(),
                                 static_cast<uint32_t>(places[i])});
    }
    call.run(args, adamw::kVariants);
    for (const Tensor& tensor : weights) tensor.unsafeGetTensorImpl()->bump_version();
  }
};

struct GradientNorm : Op<GradientNorm, Tensor(TensorList)> {
  static constexpr const char* kName = "_gradient_norm";
  static constexpr bool kDifferentiable = false;

  static const char* refusal(TensorList gradients) {
    for (const Tensor& tensor : gradients) {
      if (const char* reason = refusal_beside(gradients[0], tensor)) return reason;
      if (tensor.dtype() != gradients[0].dtype()) return "the tensors have different dtypes";
      if (!tensor.is_non_overlapping_and_dense()) return "a gradient has gaps in memory";
    }
    return gradients.empty() ? kShapesDiffer : nullptr;
  }

  static Tensor run(Call& call, TensorList gradients) {
    Tensor norm = new_tensor({}, at::kFloat);
    adamw::NormArgs args{dtype_of(gradients[0].scalar_type()), {}, norm.mutable_data_ptr<float>()};
    for (const Tensor& tensor : gradients)
      args.arrays.push_back({tensor.const_data_ptr(), tensor.numel()});
    call.run(args, adamw::kVariants);
    return norm;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<AdamW, GradientNorm>(library);
}

}  // namespace warpsmith::binding
