// Each token's log-probability and entropy, without the whole matrix of logits.
#include <ATen/ops/zeros_like.h>

#include "bindings/autocast.h"
#include "bindings/criterion.h"
#include "bindings/head_sweep.h"
#include "kernels/cross_entropy/log_probs.h"

namespace warpsmith::binding {
namespace {

// The public op's arguments.
struct Policy {
  Tensor input;
  Tensor linear_weight;
  Tensor target;
  OptionalTensor linear_bias;
  double temperature;
  double logit_scale;
  OptionalCap softcap;
  int64_t ignore_index;

  // cap tanh(scale x / cap) / temperature has the same form, with both numbers divided.
  LossOptions options() const {
    return {ignore_index, "none", 0, logit_scale / temperature,
            softcap ? OptionalCap(*softcap / temperature) : std::nullopt};
  }

  const char* refusal() const {
    if (const char* reason = head_refusal(input, linear_weight, linear_bias)) return reason;
    if (!(temperature > 0) || std::isinf(temperature)) return "the temperature is not valid";
    return loss_refusal(input, target, input.sym_sizes().slice(0, input.dim() - 1), {},
                        linear_weight.sym_size(0), options(), {});
  }

  Tensor new_result() const { return new_tensor(target.sizes(), at::kFloat); }

  // The tensors are contiguous and float32, or undefined.
  TensorTriple sweep(Call& call, Wanted wanted, const TensorPair& results,
                     const TensorPair& grads) const {
    Criterion criterion(call, target, {}, options(), input.scalar_type(), linear_weight.size(0));
    if (std::get<0>(results).defined()) criterion.watch_targets();
    const auto visit = [&](int64_t first, const Tensor& logits) {
      const auto own = [&](const Tensor& all) {
        return all.defined() ? static_cast<float*>(view_of(all).data) + first : nullptr;
      };
      const cross_entropy::LogProbRows rows{criterion.labels(first),   criterion.logit_map(),
                                            own(std::get<0>(results)), own(std::get<1>(results)),
                                            own(std::get<0>(grads)),   own(std::get<1>(grads))};
      call.run(cross_entropy::LogProbArgs{rows, view_of(logits)}, cross_entropy::kLogProbVariants);
    };
    return sweep_head(call, input, linear_weight, linear_bias, wanted, visit);
  }

  template <class Callee, class... First>
  auto call(VariantName variant, const First&... first) const {
    return Callee::call(first..., input, linear_weight, target, linear_bias, temperature,
                        logit_scale, softcap, ignore_index, variant);
  }
};

// As an op's forward() gets them.
struct PolicyAndVariant : Policy {
  VariantName variant;
};

template <class Self, class Result, class... First>
using PolicyOp = Op<Self, Result(First..., const Tensor&, const Tensor&, const Tensor&,
                                 const OptionalTensor&, double, double, OptionalCap, int64_t)>;

// Also gives the gradient of each row of the input, for a log-probability whose own is 1.
struct LogProbsKeeping : PolicyOp<LogProbsKeeping, TensorTriple> {
  static constexpr const char* kName = "_linear_log_probs_keeping";
  static constexpr bool kDifferentiable = false;

  template <class... Any>
  static const char* shown_as(const Any&... /*arguments*/) {
    return "linear_log_probs";
  }
  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Policy{arguments...}.refusal();
  }
  template <class... Arguments>
  static TensorTriple run(Call& call, const Arguments&... arguments) {
    const Policy policy{arguments...};
    const TensorPair results{policy.new_result(), policy.new_result()};
    const TensorPair grads{policy.new_result().fill_(1), Tensor()};
    return {std::get<0>(results), std::get<1>(results),
            std::get<0>(policy.sweep(call, {true, false, false}, results, grads))};
  }
};

// Makes the logits again. Autograd rounds the float32 gradients.
struct LogProbsBackward
    : PolicyOp<LogProbsBackward, TensorTriple, const Tensor&, const OptionalTensor&, Wanted> {
  static constexpr const char* kName = "_linear_log_probs_backward";

  template <class... Arguments>
  static const char* refusal(const Tensor& of_log_probs, const OptionalTensor& of_entropies,
                             Wanted /*wanted*/, const Arguments&... arguments) {
    const Policy policy{arguments...};
    for (const Tensor& grad : {of_log_probs, of_entropies.value_or(of_log_probs)}) {
      if (const char* reason = refusal_beside(policy.input, grad)) return reason;
      if (!may_equal(grad.sym_sizes(), policy.target.sym_sizes())) return kShapesDiffer;
    }
    return policy.refusal();
  }
  template <class... Arguments>
  static TensorTriple run(Call& call, const Tensor& of_log_probs,
                          const OptionalTensor& of_entropies, Wanted wanted,
                          const Arguments&... arguments) {
    const auto dense = [](const Tensor& grad) { return grad.to(at::kFloat).contiguous(); };
    return Policy{arguments...}.sweep(
        call, wanted, {}, {dense(of_log_probs), of_entropies ? dense(*of_entropies) : Tensor()});
  }
};

struct LinearLogProbs : PolicyOp<LinearLogProbs, TensorPair> {
  static constexpr const char* kName = "linear_log_probs";

  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Policy{arguments...}.refusal();
  }
  template <class... Arguments>
  static TensorPair run(Call& call, const Arguments&... arguments) {
    const Policy policy{arguments...};
    TensorPair results{policy.new_result(), policy.new_result()};
    policy.sweep(call, {}, results, {});
    return results;
  }

  // A row's gradient is a multiple of one that is known now. So under a frozen head, the logits
  // need not be made again. In float16 it would underflow before a loss scale could reach it.
  template <class... Arguments>
  static TensorPair forward(Context& context, const Arguments&... arguments) {
    const PolicyAndVariant x{arguments...};
    const Tensor bias = x.linear_bias.value_or(Tensor());
    const bool is_frozen =
        !x.linear_weight.requires_grad() && !(bias.defined() && bias.requires_grad());
    const auto [log_probs, entropies, formed] =
        is_frozen && x.input.scalar_type() != at::kHalf
            ? x.template call<LogProbsKeeping>(x.variant)
            : std::tuple_cat(x.template call<LinearLogProbs>(x.variant), std::tuple(Tensor()));
    context.set_materialize_grads(false);
    context.save_for_backward({x.input, x.linear_weight, x.target, bias, formed});
    auto& data = context.saved_data;
    data["temperature"] = x.temperature;
    data["logit_scale"] = x.logit_scale;
    data["softcap"] = x.softcap;
    data["ignore_index"] = x.ignore_index;
    return {log_probs, entropies};
  }

  static Gradients backward(Context& context, const Gradients& grads) {
    if (!grads[0].defined() && !grads[1].defined()) return {};
    const Gradients saved = context.get_saved_variables();
    // The formed gradient has no history, which a second derivative needs.
    if (saved[4].defined() && !grads[1].defined() && !c10::GradMode::is_enabled())
      return {saved[4].mul(grads[0].unsqueeze(-1))};
    auto& data = context.saved_data;
    const Policy policy{saved[0],
                        saved[1],
                        saved[2],
                        if_defined(saved[3]),
                        data["temperature"].toDouble(),
                        data["logit_scale"].toDouble(),
                        data["softcap"].toOptional<double>(),
                        data["ignore_index"].toInt()};
    const int64_t wanted = wanted_gradients(context);
    const auto [of_input, of_weight, of_bias] = policy.call<LogProbsBackward>(
        saved_variant(context), grads[0].defined() ? grads[0] : at::zeros_like(grads[1]),
        if_defined(grads[1]), Wanted{(wanted & 1) != 0, (wanted & 2) != 0, (wanted & 8) != 0});
    return only_wanted({of_input, of_weight, Tensor(), of_bias}, wanted);
  }

  static TensorPair on_autocast(const Tensor& input, const Tensor& linear_weight,
                                const Tensor& target, const OptionalTensor& linear_bias,
                                double temperature, double logit_scale, OptionalCap softcap,
                                int64_t ignore_index, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(linear_weight), target, autocast(linear_bias),
                temperature, logit_scale, softcap, ignore_index, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<LinearLogProbs, LogProbsKeeping, LogProbsBackward>(library);
  register_autocast<LinearLogProbs>(library);
}

}  // namespace warpsmith::binding
