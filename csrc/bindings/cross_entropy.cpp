#include <cmath>

#include "bindings/autocast.h"
#include "bindings/criterion.h"

namespace warpsmith::binding {

using cross_entropy::LogSum;
using cross_entropy::Totals;

void LossOptions::save(Context& context) const {
  context.saved_data["ignore_index"] = ignore_index;
  context.saved_data["reduction"] = std::string(reduction);
  context.saved_data["smoothing"] = smoothing;
  context.saved_data["logit_scale"] = logit_scale;
  context.saved_data["softcap"] = softcap;
}

LossOptions LossOptions::load(Context& context) {
  auto& data = context.saved_data;
  return {data["ignore_index"].toInt(), data["reduction"].toStringView(),
          data["smoothing"].toDouble(), data["logit_scale"].toDouble(),
          data["softcap"].toOptional<double>()};
}

const char* loss_refusal(const Tensor& input, const Tensor& target, c10::SymIntArrayRef sizes,
                         const OptionalTensor& weight, const c10::SymInt& classes,
                         const LossOptions& options, OptionalDtype dtype) {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  if (dtype && dtype != at::kFloat && dtype != input.scalar_type())
    return "the loss's dtype is neither float32 nor the logits'";
  if (target.scalar_type() != at::kLong && target.scalar_type() != at::kByte)
    return "the targets are not class indices";
  if (target.device() != input.device()) return kDifferentDevices;
  if (const char* reason = refusal_beside(input, weight)) return reason;
  if (wants_gradient(weight)) return "the classes' weights have no gradient";
  if (!may_equal(target.sym_sizes(), sizes) ||
      (weight && (weight->dim() != 1 || !may_equal(weight->sym_size(0), classes)))) {
    return kShapesDiffer;
  }
  const double cap = options.softcap.value_or(1);
  if (!std::isfinite(static_cast<float>(options.logit_scale)) ||
      !std::isnormal(static_cast<float>(cap)) || cap < 0)
    return "the logits' scale or cap is no usable float32";
  const bool is_known =
      options.reduction == "mean" || options.reduction == "sum" || !options.reduces();
  return is_known && options.smoothing >= 0 && options.smoothing <= 1
             ? nullptr
             : "the reduction or the smoothing is not valid";
}

void check_earlier_targets() {
  int64_t target = 0;
  TORCH_CHECK_INDEX(!take_bad_index(target),
                    "warpsmith.cross_entropy: the `target` of an earlier loss on the GPU held ",
                    target, "; wanted a class or `ignore_index`. That loss was NaN.");
}

Criterion::Criterion(Call& call, const Tensor& target, const OptionalTensor& weight,
                     const LossOptions& options, at::ScalarType logits_dtype, int64_t classes)
    : call_(call),
      targets_(target.to(at::kLong).contiguous()),
      weights_(weight, logits_dtype),
      options_(options),
      dtype_(dtype_of(logits_dtype)),
      classes_(classes) {}

void Criterion::watch_targets() {
  check_earlier_targets();
  const Status status = bad_index_report(bad_index_);
  TORCH_CHECK(status.ok(), "warpsmith.cross_entropy: ", status.message());
}

cross_entropy::Labels Criterion::labels(int64_t first) const {
  return {targets_.const_data_ptr<int64_t>() + first, weights_.get(), options_.ignore_index,
          static_cast<float>(options_.smoothing), bad_index_};
}

cross_entropy::LogitMap Criterion::logit_map() const {
  return {static_cast<float>(options_.logit_scale),
          static_cast<float>(options_.softcap.value_or(0))};
}

cross_entropy::PerRow Criterion::per_row(const Tensor& tensor, int64_t first) const {
  if (!tensor.defined()) return {};
  const TensorView view = view_of(tensor);
  const int64_t step = tensor.numel() == targets_.numel() ? 1 : 0;
  return {static_cast<char*>(view.data) + first * step * size_of(view.dtype), view.dtype, step};
}

Tensor Criterion::new_losses(at::ScalarType dtype) const {
  return new_tensor(targets_.sizes(), options_.reduces() ? at::kFloat : dtype);
}

Tensor Criterion::finish(const Tensor& losses, at::ScalarType dtype, const Tensor& totals) const {
  if (!options_.reduces()) {
    if (totals.defined()) add_up({}, {}, totals);
    return losses;
  }
  Tensor result = new_tensor({}, dtype);
  add_up(losses, result, totals);
  return result;
}

Tensor Criterion::totals() const {
  Tensor totals = new_tensor({2}, at::kFloat);
  add_up({}, {}, totals);
  return totals;
}

void Criterion::add_up(const Tensor& losses, const Tensor& result, const Tensor& totals) const {
  call_.prepare(cross_entropy::TotalArgs{
      labels(), dtype_, targets_.numel(), classes_, options_.reduction == "mean",
      totals.defined() ? static_cast<Totals*>(totals.data_ptr()) : nullptr,
      losses.defined() ? losses.const_data_ptr<float>() : nullptr, per_row(result)});
}

namespace {

int64_t class_dim(const Tensor& input) {
  return input.dim() > 1 ? 1 : 0;
}

Tensor classes_last(const Tensor& tensor) {
  return tensor.dim() > 2 ? tensor.movedim(1, -1) : tensor;
}

void run_on_logits(Call& call, cross_entropy::Args args, const Tensor& input) {
  args.inputs = {view_of(classes_last(input))};
  if (call.try_run(args, cross_entropy::kVariants)) return;
  const Tensor copy = classes_last(input).contiguous();
  args.inputs = {view_of(copy)};
  call.run(args, cross_entropy::kVariants);
}

struct CrossEntropyBackward
    : Op<CrossEntropyBackward,
         Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&, const Tensor&,
                const Tensor&, int64_t, Name, double, double, OptionalCap)> {
  static constexpr const char* kName = "_cross_entropy_backward";

  template <class... Rest>
  static const char* refusal(const Tensor& grad, const Rest&...) {
    return is_kernel_float(grad.scalar_type()) ? nullptr : kNotKernelFloat;
  }

  // Adjacent classes stay adjacent, as in the transposed view that a language model passes.
  static Tensor new_gradient(const Tensor& input) {
    if (input.stride(class_dim(input)) != 1)
      return empty_laid_out_like({input}, input.sizes(), input.scalar_type());
    Tensor gradient = new_tensor(classes_last(input).sizes(), input.scalar_type());
    return input.dim() > 2 ? gradient.movedim(-1, 1) : gradient;
  }

  static Tensor run(Call& call, const Tensor& grad, const Tensor& input, const Tensor& target,
                    const OptionalTensor& weight, const Tensor& log_sums, const Tensor& totals,
                    int64_t ignore_index, Name reduction, double smoothing, double logit_scale,
                    OptionalCap softcap) {
    const Criterion criterion(call, target, weight,
                              {ignore_index, reduction, smoothing, logit_scale, softcap},
                              input.scalar_type(), input.size(class_dim(input)));
    const Tensor upstream = grad.contiguous();
    const Tensor kept = log_sums.contiguous();
    Tensor gradient = new_gradient(input);
    run_on_logits(call,
                  {{criterion.labels(),
                    {},
                    static_cast<LogSum*>(view_of(kept).data),
                    criterion.per_row(upstream),
                    static_cast<const Totals*>(totals.const_data_ptr()),
                    criterion.logit_map()},
                   cross_entropy::Function::kGradient,
                   {},
                   view_of(classes_last(gradient))},
                  input);
    return gradient;
  }
};

template <class Self, class Result>
struct LossForm : Op<Self, Result(const Tensor&, const Tensor&, const OptionalTensor&, int64_t,
                                  Name, double, OptionalDtype, double, OptionalCap)> {
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "cross_entropy";
  }

  static const char* refusal(const Tensor& input, const Tensor& target,
                             const OptionalTensor& weight, int64_t ignore_index, Name reduction,
                             double smoothing, OptionalDtype dtype, double logit_scale,
                             OptionalCap softcap) {
    if (input.dim() == 0) return kShapesDiffer;
    c10::SymDimVector sizes(input.sym_sizes());
    sizes.erase(sizes.begin() + class_dim(input));
    return loss_refusal(input, target, sizes, weight, input.sym_size(class_dim(input)),
                        {ignore_index, reduction, smoothing, logit_scale, softcap}, dtype);
  }

  static Result run(Call& call, const Tensor& input, const Tensor& target,
                    const OptionalTensor& weight, int64_t ignore_index, Name reduction,
                    double smoothing, OptionalDtype dtype, double logit_scale,
                    OptionalCap softcap) {
    constexpr bool kKeeps = !std::is_same_v<Result, Tensor>;
    Criterion criterion(call, target, weight,
                        {ignore_index, reduction, smoothing, logit_scale, softcap},
                        input.scalar_type(), input.size(class_dim(input)));
    criterion.watch_targets();
    const at::ScalarType result = dtype.value_or(input.scalar_type());
    const Tensor losses = criterion.new_losses(result);
    static_assert(sizeof(LogSum) == sizeof(int64_t));
    const Tensor log_sums = kKeeps ? new_tensor(target.sizes(), at::kLong) : Tensor();
    run_on_logits(call,
                  {{criterion.labels(),
                    criterion.per_row(losses),
                    kKeeps ? static_cast<LogSum*>(log_sums.data_ptr()) : nullptr,
                    {},
                    nullptr,
                    criterion.logit_map()}},
                  input);
    if constexpr (kKeeps) {
      const Tensor totals = new_tensor({2}, at::kFloat);
      return {criterion.finish(losses, result, totals), log_sums, totals};
    } else {
      return criterion.finish(losses, result);
    }
  }
};

struct CrossEntropyKeeping : LossForm<CrossEntropyKeeping, TensorTriple> {
  static constexpr const char* kName = "_cross_entropy_keeping";
  static constexpr bool kDifferentiable = false;
};

struct CrossEntropy : LossForm<CrossEntropy, Tensor> {
  static constexpr const char* kName = "cross_entropy";

  static Tensor forward(Context& context, const Tensor& input, const Tensor& target,
                        const OptionalTensor& weight, int64_t ignore_index, Name reduction,
                        double smoothing, OptionalDtype dtype, double logit_scale,
                        OptionalCap softcap, VariantName variant) {
    auto [loss, log_sums, totals] =
        CrossEntropyKeeping::call(input, target, weight, ignore_index, reduction, smoothing, dtype,
                                  logit_scale, softcap, variant);
    context.save_for_backward({input, target, weight.value_or(Tensor()), log_sums, totals});
    LossOptions{ignore_index, reduction, smoothing, logit_scale, softcap}.save(context);
    return loss;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    const auto [ignore_index, reduction, smoothing, logit_scale, softcap] =
        LossOptions::load(context);
    return {CrossEntropyBackward::call(grad, saved[0], saved[1], if_defined(saved[2]), saved[3],
                                       saved[4], ignore_index, reduction, smoothing, logit_scale,
                                       softcap, saved_variant(context))};
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                            int64_t ignore_index, Name reduction, double smoothing,
                            OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(input, target, weight, ignore_index, reduction, smoothing,
                autocast_dtype(input, dtype), logit_scale, softcap, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<CrossEntropy, CrossEntropyKeeping, CrossEntropyBackward>(library);
  register_autocast<CrossEntropy>(library);
}

}  // namespace warpsmith::binding
