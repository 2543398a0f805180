// Each token's log-probability and entropy, without the whole matrix of logits.
#include <ATen/ops/zeros_like.h>

#include "bindings/autocast.h"
#include "bindings/criterion.h"
#include "bindings/head_sweep.h"
#include "kernels/cross_entropy/log_probs.h"

namespace warpsmith::binding {
namespace {

// What the forward pass leaves for the backward pass, beside the rows' summaries.
enum class Keeping : uint8_t {
  kNothing,
  kGradient,  // of each row of the input, for a result whose own is 1
  kLogits,    // of the first rows: no more of them than the weight has elements
};

// The log-probabilities, the entropies, the summaries, and that.
using Kept = std::tuple<Tensor, Tensor, Tensor, Tensor>;

template <class T>
T* rows_from(const Tensor& tensor, int64_t first) {
  return tensor.defined() ? static_cast<T*>(view_of(tensor).data) + first : nullptr;
}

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

  Criterion criterion(Call& call) const {
    return {call, target, {}, options(), input.scalar_type(), linear_weight.size(0)};
  }

  Kept results(Call& call, Keeping keeping) const {
    using cross_entropy::RowSummary;
    const bool forms = keeping == Keeping::kGradient;
    at::DimVector sizes(target.sizes());
    const Tensor log_probs = new_tensor(sizes, at::kFloat);
    const Tensor entropies = new_tensor(sizes, at::kFloat);
    const Tensor ones = forms ? new_tensor(sizes, at::kFloat).fill_(1) : Tensor();
    sizes.push_back(sizeof(RowSummary) / sizeof(float));
    const Tensor summaries = new_tensor(sizes, at::kFloat);
    Criterion labels = criterion(call);
    labels.watch_targets();
    const auto visit = [&](int64_t first, const Tensor& logits) {
      const cross_entropy::LogProbRows rows{labels.labels(first),
                                            labels.logit_map(),
                                            rows_from<RowSummary>(summaries, first),
                                            rows_from<float>(log_probs, first),
                                            rows_from<float>(entropies, first),
                                            0,
                                            logits.size(1),
                                            rows_from<float>(ones, first)};
      call.run(cross_entropy::LogProbArgs{rows, view_of(logits)}, cross_entropy::kLogProbVariants);
    };
    if (keeping != Keeping::kLogits) {
      return {log_probs, entropies, summaries,
              std::get<0>(sweep_head(call, input, linear_weight, linear_bias, {forms}, visit))};
    }
    const Tensor matrix = input.reshape({target.numel(), input.size(-1)});
    const Tensor held =
        logits_of(call, matrix.slice(0, 0, matrix.size(1)), linear_weight, linear_bias);
    visit(0, held);
    sweep_head(call, matrix.slice(0, held.size(0)), linear_weight, linear_bias, {},
               [&](int64_t first, const Tensor& logits) { visit(held.size(0) + first, logits); });
    return {log_probs, entropies, summaries, held};
  }

  // The tensors are contiguous, and all but `held` are float32. That and the last may be undefined.
  TensorTriple gradients(Call& call, Wanted wanted, const Tensor& summaries, const Tensor& held,
                         const Tensor& of_log_probs, const Tensor& of_entropies) const {
    const Criterion labels = criterion(call);
    const int64_t held_rows = held.defined() ? held.size(0) : 0;
    const auto visit = [&](int64_t first, const Tensor& logits) {
      const cross_entropy::LogProbRows rows{labels.labels(),
                                            labels.logit_map(),
                                            rows_from<cross_entropy::RowSummary>(summaries, 0),
                                            nullptr,
                                            nullptr,
                                            first,
                                            linear_weight.size(0),
                                            rows_from<float>(of_log_probs, 0),
                                            rows_from<float>(of_entropies, 0),
                                            rows_from<char>(held, 0),
                                            held_rows};
      call.run(cross_entropy::LogProbArgs{rows, view_of(logits)}, cross_entropy::kLogProbVariants);
    };
    return sweep_classes(call, input, linear_weight, linear_bias, held_rows, wanted, visit);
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

template <Keeping What>
struct LogProbsKeeping : PolicyOp<LogProbsKeeping<What>, Kept> {
  static constexpr const char* kName =
      What == Keeping::kGradient ? "_linear_log_probs_keeping" : "_linear_log_probs_holding";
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
  static Kept run(Call& call, const Arguments&... arguments) {
    return Policy{arguments...}.results(call, What);
  }
};

// Makes those logits again that are not held. Autograd rounds the bias's float32 gradient.
struct LogProbsBackward
    : PolicyOp<LogProbsBackward, TensorTriple, const Tensor&, const OptionalTensor&, const Tensor&,
               const OptionalTensor&, Wanted> {
  static constexpr const char* kName = "_linear_log_probs_backward";

  template <class... Arguments>
  static const char* refusal(const Tensor& of_log_probs, const OptionalTensor& of_entropies,
                             const Tensor& summaries, const OptionalTensor& held, Wanted /*wanted*/,
                             const Arguments&... arguments) {
    const Policy policy{arguments...};
    for (const Tensor& grad : {of_log_probs, of_entropies.value_or(of_log_probs)}) {
      if (const char* reason = refusal_beside(policy.input, grad)) return reason;
      if (!may_equal(grad.sym_sizes(), policy.target.sym_sizes())) return kShapesDiffer;
    }
    if (const char* reason = refusal_beside(policy.input, summaries)) return reason;
    constexpr int64_t kFloats = sizeof(cross_entropy::RowSummary) / sizeof(float);
    if (!may_equal(summaries.sym_numel(), policy.target.sym_numel() * kFloats))
      return kShapesDiffer;
    if (const char* reason = policy.refusal()) return reason;
    if (!held) return nullptr;
    const bool fits = held->device() == policy.input.device() &&
                      held->dtype() == policy.input.dtype() && held->dim() == 2 &&
                      may_equal(held->sym_size(1), policy.linear_weight.sym_size(0));
    return fits ? nullptr : "the held logits are not the head's";
  }
  template <class... Arguments>
  static TensorTriple run(Call& call, const Tensor& of_log_probs,
                          const OptionalTensor& of_entropies, const Tensor& summaries,
                          const OptionalTensor& held, Wanted wanted,
                          const Arguments&... arguments) {
    const auto dense = [](const Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); };
    return Policy{arguments...}.gradients(call, wanted, dense(summaries),
                                          held ? held->contiguous() : Tensor(), dense(of_log_probs),
                                          of_entropies ? dense(*of_entropies) : Tensor());
  }
};

struct SummarisedLogProbs;

// The log-probabilities and the entropies. A third result is the summaries, with no gradient.
template <class Self, class Result, class Summarised = SummarisedLogProbs>
struct LogProbs : PolicyOp<Self, Result> {
  static Result first_of(const Kept& kept) {
    if constexpr (std::is_same_v<Result, TensorPair>) {
      return {std::get<0>(kept), std::get<1>(kept)};
    } else {
      return {std::get<0>(kept), std::get<1>(kept), std::get<2>(kept)};
    }
  }

  template <class... Any>
  static const char* shown_as(const Any&... /*arguments*/) {
    return "linear_log_probs";
  }
  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Policy{arguments...}.refusal();
  }
  template <class... Arguments>
  static Result run(Call& call, const Arguments&... arguments) {
    return first_of(Policy{arguments...}.results(call, Keeping::kNothing));
  }

  // A row's gradient is a multiple of one that is known now. So under a frozen head, the logits
  // need not be made again. In float16 it would underflow before a loss scale could reach it.
  // A head that trains will need memory for its gradient, and may hold as much again in logits.
  template <class... Arguments>
  static Result forward(Context& context, const Arguments&... arguments) {
    const PolicyAndVariant x{arguments...};
    const Tensor bias = x.linear_bias.value_or(Tensor());
    const bool holds = x.linear_weight.requires_grad();
    const bool forms =
        !holds && !(bias.defined() && bias.requires_grad()) && x.input.scalar_type() != at::kHalf;
    const Kept kept =
        forms   ? x.template call<LogProbsKeeping<Keeping::kGradient>>(x.variant)
        : holds ? x.template call<LogProbsKeeping<Keeping::kLogits>>(x.variant)
                : std::tuple_cat(x.template call<Summarised>(x.variant), std::tuple(Tensor()));
    const Tensor& summaries = std::get<2>(kept);
    if (std::is_same_v<Result, TensorTriple>) context.mark_non_differentiable({summaries});
    context.set_materialize_grads(false);
    const Tensor& last = std::get<3>(kept);
    context.save_for_backward({x.input, x.linear_weight, x.target, bias, forms ? last : Tensor(),
                               summaries, holds ? last : Tensor()});
    auto& data = context.saved_data;
    data["temperature"] = x.temperature;
    data["logit_scale"] = x.logit_scale;
    data["softcap"] = x.softcap;
    data["ignore_index"] = x.ignore_index;
    return first_of(kept);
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
        if_defined(grads[1]), saved[5], if_defined(saved[6]),
        Wanted{(wanted & 1) != 0, (wanted & 2) != 0, (wanted & 8) != 0});
    return only_wanted({of_input, of_weight, Tensor(), of_bias}, wanted);
  }

  static Result on_autocast(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const OptionalTensor& linear_bias, double temperature,
                            double logit_scale, OptionalCap softcap, int64_t ignore_index,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return Self::call(autocast(input), autocast(linear_weight), target, autocast(linear_bias),
                      temperature, logit_scale, softcap, ignore_index, variant);
  }
};

struct LinearLogProbs : LogProbs<LinearLogProbs, TensorPair> {
  static constexpr const char* kName = "linear_log_probs";
};

struct SummarisedLogProbs : LogProbs<SummarisedLogProbs, TensorTriple> {
  static constexpr const char* kName = "_linear_log_probs_summarised";
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<LinearLogProbs, SummarisedLogProbs, LogProbsKeeping<Keeping::kGradient>,
               LogProbsKeeping<Keeping::kLogits>, LogProbsBackward>(library);
  register_autocast<LinearLogProbs, SummarisedLogProbs>(library);
}

}  // namespace warpsmith::binding
