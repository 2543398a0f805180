#include "bindings/autocast.h"
#include "bindings/expert_stack.h"
#include "bindings/layout.h"
#include "kernels/experts/slots.h"

namespace warpsmith::binding {
namespace {

const char* groups_refusal(const Tensor& input, const ExpertStack& weight, const Tensor& sizes) {
  if (input.dim() != 2 || sizes.dim() != 1) return kShapesDiffer;
  if (const char* reason = weight.refusal(input, input.sym_size(1))) return reason;
  if (sizes.device() != input.device()) return kDifferentDevices;
  if (sizes.dtype() != at::kInt && sizes.dtype() != at::kLong)
    return "the sizes are not int32 or int64";
  return may_equal(sizes.sym_size(0), weight.values.sym_size(0)) ? nullptr : kShapesDiffer;
}

// A size that is impossible stays so.
Tensor sizes_as_int32(const Tensor& sizes) {
  return (sizes.dtype() == at::kInt ? sizes : sizes.clamp(-1, INT32_MAX).to(at::kInt)).contiguous();
}

enum GroupedArgument : uint8_t { kGroupedInput, kGroupedWeight, kGroupedSizes, kGroupedBias };

// The gradients of the input, the weight and the bias. `wanted` has a bit for each GroupedArgument.
struct GroupedLinearBackward
    : Op<GroupedLinearBackward,
         TensorTriple(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                      const OptionalTensor&, int64_t, int64_t)> {
  static constexpr const char* kName = "_grouped_linear_backward";

  static const char* refusal(const Tensor& grad, const Tensor& input, const Tensor& weight,
                             const Tensor& sizes, const OptionalTensor& groups, int64_t group_size,
                             int64_t /*wanted*/) {
    if (grad.device() != input.device() || grad.dtype() != input.dtype())
      return "the gradient is not like the input";
    return groups_refusal(input, {weight, groups, group_size, {}}, sizes);
  }

  static TensorTriple run(Call& call, const Tensor& given_grad, const Tensor& input,
                          const Tensor& weight, const Tensor& given_sizes,
                          const OptionalTensor& groups, int64_t group_size, int64_t wanted) {
    const ExpertStack stack(weight, groups, group_size, {});
    const Tensor grad = aligned_dense(given_grad);
    const Tensor sizes = sizes_as_int32(given_sizes);
    if (grad.sizes() != Ints{input.size(0), weight.size(1)}) throw Declined{kShapesDiffer};
    auto [of_input, of_weight, of_bias] = TensorTriple(nothing(), nothing(), nothing());
    if ((wanted >> kGroupedInput & 1) != 0) {
      of_input = new_tensor(input.sizes(), input.scalar_type());
      const ExpertStack readable = stack.readable();
      experts::ProductArgs args = readable.input_gradient(grad, sizes, of_input);
      args.fills_rest = true;
      call.run(args, experts::kVariants);
    }
    if ((wanted >> kGroupedWeight & 1) != 0) {
      of_weight = stack.empty_gradient();
      const Tensor dense = aligned_dense(input);
      call.run(experts::GradientArgs{view_of(grad), nullptr, sizes.const_data_ptr<int>(),
                                     view_of(dense), view_of(of_weight)},
               experts::kVariants);
    }
    if ((wanted >> kGroupedBias & 1) != 0) {
      of_bias = new_tensor({weight.size(0), weight.size(1)}, input.scalar_type());
      call.prepare(experts::GroupSumArgs{view_of(grad), nullptr, nullptr,
                                         sizes.const_data_ptr<int>(), grad.size(0),
                                         view_of(of_bias)});
    }
    return {of_input, of_weight, of_bias};
  }
};

struct GroupedLinear
    : Op<GroupedLinear, Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                               const OptionalTensor&, int64_t)> {
  static constexpr const char* kName = "grouped_linear";

  static const char* refusal(const Tensor& input, const Tensor& weight, const Tensor& sizes,
                             const OptionalTensor& bias, const OptionalTensor& groups,
                             int64_t group_size) {
    return groups_refusal(input, {weight, groups, group_size, bias}, sizes);
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& weight,
                    const Tensor& given_sizes, const OptionalTensor& bias,
                    const OptionalTensor& groups, int64_t group_size) {
    const ExpertStack stack = ExpertStack(weight, groups, group_size, bias).readable();
    const Tensor dense = aligned_dense(input);
    const Tensor sizes = sizes_as_int32(given_sizes);
    Tensor output = new_tensor({input.size(0), weight.size(1)}, input.scalar_type());
    experts::ProductArgs args = stack.product(dense, sizes, output);
    args.fills_rest = true;
    call.run(args, experts::kVariants);
    return output;
  }

  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& weight, const Tensor& sizes, const OptionalTensor& /*bias*/,
                   const OptionalTensor& groups, int64_t group_size) {
    context.save_for_backward({input, weight, sizes, groups.value_or(Tensor())});
    context.saved_data["group_size"] = group_size;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const Gradients saved = context.get_saved_variables();
    const int64_t wanted = wanted_gradients(context);
    const auto [of_input, of_weight, of_bias] = GroupedLinearBackward::call(
        grad, saved[0], saved[1], saved[2], if_defined(saved[3]),
        context.saved_data["group_size"].toInt(), wanted, saved_variant(context));
    return only_wanted({of_input, of_weight, Tensor(), of_bias}, wanted);
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& weight, const Tensor& sizes,
                            const OptionalTensor& bias, const OptionalTensor& groups,
                            int64_t group_size, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), groups ? weight : autocast(weight), sizes, autocast(bias), groups,
                group_size, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<GroupedLinear, GroupedLinearBackward>(library);
  register_autocast<GroupedLinear>(library);
}

}  // namespace warpsmith::binding
