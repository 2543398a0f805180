#include "kernels/experts/route.h"

#include "bindings/layout.h"
#include "bindings/op.h"

namespace warpsmith::binding {
namespace {

const char* scores_refusal(const Tensor& logits, Name score) {
  if (!is_kernel_float(logits.scalar_type())) return kNotKernelFloat;
  if (logits.dim() == 0) return kShapesDiffer;
  return score == "softmax" || score == "sigmoid" ? nullptr : "the score is not known";
}

// All three tensors are contiguous.
experts::RouteArgs route_args(const Tensor& logits, const Tensor& chosen, const Tensor& weights,
                              Name score, bool normalize, double scale) {
  return {{view_of(logits).data, dtype_of(logits.scalar_type())},
          c10::multiply_integers(logits.sizes().slice(0, logits.dim() - 1)),
          logits.size(-1),
          chosen.size(-1),
          score == "sigmoid",
          normalize,
          static_cast<float>(scale),
          static_cast<int64_t*>(view_of(chosen).data),
          static_cast<float*>(view_of(weights).data)};
}

struct RouteBackward
    : Op<RouteBackward, Tensor(const Tensor&, const Tensor&, const Tensor&, Name, bool, double)> {
  static constexpr const char* kName = "_route_backward";

  static const char* refusal(const Tensor& grad, const Tensor& logits, const Tensor& chosen,
                             Name score, bool /*normalize*/, double /*scale*/) {
    if (const char* reason = scores_refusal(logits, score)) return reason;
    if (grad.device() != logits.device() || chosen.device() != logits.device())
      return kDifferentDevices;
    const size_t leading = logits.dim() - 1;
    const bool fits =
        grad.dtype() == at::kFloat && chosen.dtype() == at::kLong && chosen.dim() == logits.dim() &&
        may_equal(grad.sym_sizes(), chosen.sym_sizes()) &&
        may_equal(grad.sym_sizes().slice(0, leading), logits.sym_sizes().slice(0, leading));
    return fits ? nullptr : kShapesDiffer;
  }

  static Tensor run(Call& call, const Tensor& grad, const Tensor& logits, const Tensor& chosen,
                    Name score, bool normalize, double scale) {
    const Tensor dense[] = {logits.contiguous(), chosen.contiguous(), grad.contiguous()};
    Tensor output = new_tensor(logits.sizes(), logits.scalar_type());
    if (output.numel() == 0) return output;
    experts::RouteArgs args = route_args(dense[0], dense[1], dense[2], score, normalize, scale);
    args.of_logits = output.data_ptr();
    call.run(args, experts::kRouteVariants);
    return output;
  }
};

struct Route : Op<Route, TensorPair(const Tensor&, const OptionalTensor&, int64_t, Name, bool,
                                    std::optional<int64_t>, std::optional<int64_t>, double)> {
  static constexpr const char* kName = "route";

  static const char* refusal(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                             Name score, bool /*normalize*/, std::optional<int64_t> groups,
                             std::optional<int64_t> top_groups, double /*scale*/) {
    if (const char* reason = scores_refusal(logits, score)) return reason;
    if (const char* reason = refusal_beside(logits, bias)) return reason;
    const bool fits =
        top_k > 0 && top_k <= kWarpSize && groups.has_value() == top_groups.has_value() &&
        (!bias || (bias->dim() == 1 && may_equal(bias->sym_size(0), logits.sym_size(-1))));
    return fits ? nullptr : "it takes up to 32 choices, and a bias for each expert";
  }

  static TensorPair run(Call& call, const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                        Name score, bool normalize, std::optional<int64_t> groups,
                        std::optional<int64_t> top_groups, double scale) {
    const Tensor dense = logits.contiguous();
    const Tensor dense_bias = bias ? bias->contiguous() : Tensor();
    at::DimVector sizes(logits.sizes());
    sizes.back() = top_k;
    const Tensor chosen = new_tensor(sizes, at::kLong);
    const Tensor weights = new_tensor(sizes, at::kFloat);
    experts::RouteArgs args = route_args(dense, chosen, weights, score, normalize, scale);
    if (bias) args.bias = {view_of(dense_bias).data, dtype_of(bias->scalar_type())};
    args.groups = groups.value_or(1);
    args.top_groups = top_groups.value_or(1);
    call.run(args, experts::kRouteVariants);
    return {weights, chosen};
  }

  static void save(Context& context, const TensorPair& output, const Tensor& logits,
                   const OptionalTensor& /*bias*/, int64_t /*top_k*/, Name score, bool normalize,
                   std::optional<int64_t> /*groups*/, std::optional<int64_t> /*top_groups*/,
                   double scale) {
    context.mark_non_differentiable({std::get<1>(output)});
    context.set_materialize_grads(false);
    context.save_for_backward({logits, std::get<1>(output)});
    context.saved_data["score"] = score;
    context.saved_data["normalize"] = normalize;
    context.saved_data["scale"] = scale;
  }

  static Gradients backward(Context& context, const Gradients& grads) {
    if (!grads[0].defined()) return {};
    const Gradients saved = context.get_saved_variables();
    auto& data = context.saved_data;
    return {RouteBackward::call(grads[0], saved[0], saved[1], data["score"].toStringView(),
                                data["normalize"].toBool(), data["scale"].toDouble(), {})};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Route, RouteBackward>(library);
}

}  // namespace warpsmith::binding
