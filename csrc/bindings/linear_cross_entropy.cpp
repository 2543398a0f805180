// The loss of input @ weight.T, without the whole matrix of logits.
#include "bindings/autocast.h"
#include "bindings/criterion.h"
#include "bindings/head_sweep.h"

namespace warpsmith::binding {
namespace {

using OptionalIndex = std::optional<int64_t>;

constexpr int64_t kDefaultIgnoreIndex = -100;

// The public op's arguments.
struct Head {
  const Tensor& input;
  const Tensor& linear_weight;
  const Tensor& target;
  const OptionalTensor& linear_bias;
  const OptionalTensor& weight;
  Name reduction;
  OptionalIndex ignore_index;
  double smoothing;
  OptionalDtype dtype;
  double logit_scale;
  OptionalCap softcap;

  LossOptions options() const {
    return {ignore_index.value_or(kDefaultIgnoreIndex), reduction, smoothing, logit_scale, softcap};
  }

  const char* refusal() const {
    if (const char* reason = head_refusal(input, linear_weight, linear_bias)) return reason;
    return loss_refusal(input, target, input.sym_sizes().slice(0, input.dim() - 1), weight,
                        linear_weight.sym_size(0), options(), dtype);
  }
};

// The loss, and the gradients that are wanted.
class Sweep {
 public:
  Sweep(Call& call, const Head& head, Wanted wanted, const Tensor& upstream = {})
      : call_(call),
        head_(head),
        wanted_(wanted),
        criterion_(call, head.target, head.weight, head.options(), head.input.scalar_type(),
                   head.linear_weight.size(0)),
        upstream_(upstream.defined() ? upstream.contiguous() : Tensor()),
        losses_(criterion_.new_losses(loss_dtype())) {
    if (!upstream.defined()) criterion_.watch_targets();
    if (differentiates()) totals_ = criterion_.totals();
    gradients_ = sweep_head(call, head.input, head.linear_weight, head.linear_bias, wanted,
                            [&](int64_t first, const Tensor& logits) { run_loss(first, logits); });
  }

  Tensor loss() const { return criterion_.finish(losses_, loss_dtype()); }
  TensorTriple gradients() const { return gradients_; }

 private:
  bool differentiates() const { return wanted_ != Wanted{}; }
  at::ScalarType loss_dtype() const { return head_.dtype.value_or(head_.input.scalar_type()); }

  void run_loss(int64_t first, const Tensor& logits) {
    cross_entropy::Args args{{criterion_.labels(first), criterion_.per_row(losses_, first)},
                             cross_entropy::Function::kLoss,
                             {view_of(logits)},
                             view_of(logits)};
    args.logit_map = criterion_.logit_map();
    const bool fuses =
        call_.variant() ? call_.variant() == "fused" : differentiates() && head_.smoothing == 0;
    if (!fuses && !differentiates()) return call_.run(args, cross_entropy::kLinearVariants);

    if (!totals_.defined()) totals_ = criterion_.totals();
    args.totals = static_cast<const cross_entropy::Totals*>(totals_.const_data_ptr());
    args.upstream = criterion_.per_row(upstream_, first);
    const Tensor log_sums = fuses ? Tensor() : new_tensor({logits.size(0)}, at::kLong);
    if (!fuses) {
      args.log_sums = static_cast<cross_entropy::LogSum*>(log_sums.data_ptr());
      call_.run(args, cross_entropy::kLinearVariants);
    }
    args.function = fuses ? cross_entropy::Function::kBoth : cross_entropy::Function::kGradient;
    call_.run(args, cross_entropy::kLinearVariants);
  }

  Call& call_;
  const Head& head_;
  Wanted wanted_;
  Criterion criterion_;
  Tensor upstream_;
  Tensor losses_;
  Tensor totals_;
  TensorTriple gradients_;
};

// sums * factor, in float32, as a new tensor of `dtype`.
struct FormedBackward : Op<FormedBackward, Tensor(const Tensor&, const Tensor&, at::ScalarType)> {
  static constexpr const char* kName = "_formed_backward";
  static const char* refusal(const Tensor& sums, const Tensor& factor, at::ScalarType /*dtype*/) {
    return refusal_beside(sums, factor);
  }
  static Tensor run(Call& call, const Tensor& sums, const Tensor& factor, at::ScalarType dtype) {
    const Tensor dense = sums.contiguous();
    Tensor output = new_tensor(sums.sizes(), dtype);
    call.prepare(cross_entropy::ScaleArgs{
        view_of(dense), view_of(output), {view_of(factor).data, dtype_of(factor.scalar_type())}});
    return output;
  }
};

// An op whose arguments are the public op's, and then `Extra`.
template <class Self, class Result, class... Extra>
struct HeadOp : Op<Self, Result(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                const OptionalTensor&, Name, OptionalIndex, double, OptionalDtype,
                                double, OptionalCap, Extra...)> {
  static const char* refusal(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                             const OptionalTensor& linear_bias, const OptionalTensor& weight,
                             Name reduction, OptionalIndex ignore_index, double smoothing,
                             OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                             Extra...) {
    return Head{input,        linear_weight, target, linear_bias, weight, reduction,
                ignore_index, smoothing,     dtype,  logit_scale, softcap}
        .refusal();
  }
  static Result run(Call& call, const Tensor& input, const Tensor& linear_weight,
                    const Tensor& target, const OptionalTensor& linear_bias,
                    const OptionalTensor& weight, Name reduction, OptionalIndex ignore_index,
                    double smoothing, OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                    Extra... extra) {
    return Self::sweep(call,
                       {input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
                        smoothing, dtype, logit_scale, softcap},
                       extra...);
  }
};

// The loss, and the gradients that it would have for an upstream gradient of 1.
struct HeadKeeping : HeadOp<HeadKeeping, std::tuple<Tensor, Tensor, Tensor, Tensor>, Wanted> {
  static constexpr const char* kName = "_linear_cross_entropy_keeping";
  static constexpr bool kDifferentiable = false;
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "linear_cross_entropy";
  }
  static auto sweep(Call& call, const Head& head, Wanted wanted) {
    const Sweep sweep(call, head, wanted);
    return std::tuple_cat(std::tuple(sweep.loss()), sweep.gradients());
  }
};

// Makes the logits again. Autograd rounds the float32 gradients.
struct HeadBackward : HeadOp<HeadBackward, TensorTriple, const Tensor&, Wanted> {
  static constexpr const char* kName = "_linear_cross_entropy_backward";
  static TensorTriple sweep(Call& call, const Head& head, const Tensor& grad, Wanted wanted) {
    return Sweep(call, head, wanted, grad).gradients();
  }
};

struct LinearCrossEntropy : HeadOp<LinearCrossEntropy, Tensor> {
  static constexpr const char* kName = "linear_cross_entropy";
  static Tensor sweep(Call& call, const Head& head) { return Sweep(call, head, {}).loss(); }

  static Tensor forward(Context& context, const Tensor& input, const Tensor& linear_weight,
                        const Tensor& target, const OptionalTensor& linear_bias,
                        const OptionalTensor& weight, Name reduction, OptionalIndex ignore_index,
                        double smoothing, OptionalDtype dtype, double logit_scale,
                        OptionalCap softcap, VariantName variant) {
    const LossOptions options{ignore_index.value_or(kDefaultIgnoreIndex), reduction, smoothing,
                              logit_scale, softcap};
    options.save(context);
    Gradients saved{input, linear_weight, target, linear_bias.value_or(Tensor()),
                    weight.value_or(Tensor())};
    Tensor loss;
    // float16's gradients would underflow before a loss scale could reach them.
    if (!options.reduces() || input.scalar_type() == at::kHalf) {
      loss = call(input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
                  smoothing, dtype, logit_scale, softcap, variant);
    } else {
      const Wanted wanted{input.requires_grad(), linear_weight.requires_grad(),
                          linear_bias && linear_bias->requires_grad()};
      saved.resize(kFormed + wanted.size());
      std::tie(loss, saved[kFormed], saved[kFormed + 1], saved[kFormed + 2]) =
          HeadKeeping::call(input, linear_weight, target, linear_bias, weight, reduction,
                            ignore_index, smoothing, dtype, logit_scale, softcap, wanted, variant);
    }
    context.save_for_backward(saved);
    return loss;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    const Wanted wanted{context.needs_input_grad(0), context.needs_input_grad(1),
                        saved[3].defined() && context.needs_input_grad(3)};
    std::array<Tensor, 3> found;
    // Those formed ahead have no history, which a second derivative needs.
    if (saved.size() > kFormed && !c10::GradMode::is_enabled()) {
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (wanted[i])
          found[i] =
              FormedBackward::call(saved[kFormed + i], grad, saved[0].scalar_type(), std::nullopt);
      }
    } else {
      const auto [ignore_index, reduction, smoothing, logit_scale, softcap] =
          LossOptions::load(context);
      std::tie(found[0], found[1], found[2]) = HeadBackward::call(
          saved[0], saved[1], saved[2], if_defined(saved[3]), if_defined(saved[4]), reduction,
          ignore_index, smoothing, grad.scalar_type(), logit_scale, softcap, grad, wanted,
          saved_variant(context));
    }
    const auto if_wanted = [&](size_t i) { return wanted[i] ? found[i] : Tensor(); };
    return {if_wanted(0), if_wanted(1), Tensor(), if_wanted(2)};
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const OptionalTensor& linear_bias, const OptionalTensor& weight,
                            Name reduction, OptionalIndex ignore_index, double smoothing,
                            OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(linear_weight), target, autocast(linear_bias), weight,
                reduction, ignore_index, smoothing, autocast_dtype(input, dtype), logit_scale,
                softcap, variant);
  }

 private:
  // Where the gradients that the forward pass formed begin among the saved tensors.
  static constexpr size_t kFormed = 5;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<LinearCrossEntropy, HeadKeeping, HeadBackward, FormedBackward>(library);
  register_autocast<LinearCrossEntropy>(library);
}

}  // namespace warpsmith::binding
