#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "bindings/sequences.h"
#include "kernels/linear_attention/delta_rule.h"

namespace warpsmith::binding {
namespace {

using OptionalScale = std::optional<double>;

// The five tensors of the tokens, as [B, T, ...].
struct DeltaTokens {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor log_decay;
  Tensor beta;

  const char* refusal(const OptionalTensor& bounds) const {
    for (const Tensor* tensor : {&query, &key, &value, &log_decay, &beta}) {
      if (const char* reason = refusal_beside(query, *tensor)) return reason;
    }
    if (key.dtype() != query.dtype() || value.dtype() != query.dtype())
      return "the queries, keys and values have different dtypes";
    if (query.dim() != 4 || value.dim() != 4) return kShapesDiffer;
    const c10::SymIntArrayRef heads = value.sym_sizes().slice(0, 3);
    const bool fits = may_equal(query.sym_sizes(), key.sym_sizes()) &&
                      may_equal(query.sym_sizes().slice(0, 2), heads.slice(0, 2)) &&
                      may_equal(log_decay.sym_sizes(), heads) && may_equal(beta.sym_sizes(), heads);
    if (!fits || TORCH_GUARD_OR_FALSE(key.sym_size(2).sym_eq(0)) ||
        !may_equal(value.sym_size(2) % key.sym_size(2), 0))
      return kShapesDiffer;
    if (TORCH_GUARD_OR_FALSE(key.sym_size(3).sym_gt(linear_attention::kWidestRecurrentKey)))
      return "the keys have more than 256 elements";
    return bounds_refusal(query, bounds);
  }

  const char* state_refusal(const OptionalTensor& state, const c10::SymInt& count) const {
    if (!state) return nullptr;
    if (const char* reason = refusal_beside(query, state)) return reason;
    const bool fits = may_equal(state->sym_sizes(),
                                {count, value.sym_size(2), key.sym_size(3), value.sym_size(3)});
    return fits ? nullptr : kShapesDiffer;
  }

  Tensor new_state(const SequenceTable& table) const {
    return new_tensor({table.get().count, value.size(2), key.size(3), value.size(3)}, at::kFloat);
  }

  linear_attention::Inputs inputs(const SequenceTable& table, const float* initial_state,
                                  OptionalScale scale, bool normalises) {
    for (Tensor* heads : {&query, &key, &value}) *heads = in_vectors(*heads);
    const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(key.size(3))));
    return {view_of(query), view_of(key), view_of(value), view_of(log_decay),
            view_of(beta),  table.get(),  initial_state,  static_cast<float>(factor),
            normalises};
  }
};

using SixTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

struct DeltaRuleBackward
    : Op<DeltaRuleBackward,
         SixTensors(const Tensor&, const OptionalTensor&, const OptionalTensor&, const Tensor&,
                    const Tensor&, const Tensor&, const Tensor&, const Tensor&, OptionalScale,
                    const OptionalTensor&, bool, const OptionalTensor&)> {
  static constexpr const char* kName = "_gated_delta_rule_backward";

  static const char* refusal(const Tensor& of_output, const OptionalTensor& of_state,
                             const OptionalTensor& /*records*/, const Tensor& q, const Tensor& k,
                             const Tensor& v, const Tensor& g, const Tensor& beta,
                             OptionalScale /*scale*/, const OptionalTensor& initial,
                             bool /*normalises*/, const OptionalTensor& bounds) {
    const DeltaTokens tokens{q, k, v, g, beta};
    if (const char* reason = tokens.refusal(bounds)) return reason;
    if (const char* reason = refusal_beside(q, of_output)) return reason;
    if (const char* reason = tokens.state_refusal(of_state, sequence_count(q, bounds)))
      return reason;
    return tokens.state_refusal(initial, sequence_count(q, bounds));
  }

  static SixTensors run(Call& call, const Tensor& of_output, const OptionalTensor& of_state,
                        const OptionalTensor& records, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Tensor& g, const Tensor& beta, OptionalScale scale,
                        const OptionalTensor& initial, bool normalises,
                        const OptionalTensor& bounds) {
    if (of_output.sizes() != v.sizes()) throw Declined{kShapesDiffer};
    DeltaTokens tokens{q, k, v, g, beta};
    const SequenceTable table(q, bounds);
    const Tensor first = dense_as(initial, at::kFloat);
    const Tensor of_last = dense_as(of_state, at::kFloat);
    const Tensor grad = in_vectors(of_output);
    const Tensor results[] = {new_like(q), new_like(k),    new_like(v),
                              new_like(g), new_like(beta), initial ? new_like(first) : nothing()};
    const auto data = [&](int i) { return data_or_null(results[i]); };
    auto inputs = tokens.inputs(table, data_or_null<float>(first), scale, normalises);
    // A hook on the saved tensors may have moved them anywhere.
    if (records && records->device() == q.device() && records->is_contiguous() &&
        records->nbytes() == record_bytes(inputs, call.facts()) &&
        is_aligned(records->const_data_ptr(), kVectorBytes))
      inputs.records = data_or_null(*records);
    call.run(linear_attention::GradientArgs{inputs, view_of(grad), data_or_null<float>(of_last),
                                            data(0), data(1), data(2), data(3), data(4),
                                            data_or_null<float>(results[5])},
             linear_attention::kVariants);
    return {results[0], results[1], results[2], results[3], results[4], results[5]};
  }
};

// With `Keeps`, the third result is the records for the backward pass, or is empty.
template <class Self, class Result, bool Keeps>
struct DeltaRuleOp
    : Op<Self, Result(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                      OptionalScale, const OptionalTensor&, bool, const OptionalTensor&)> {
  static const char* refusal(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                             const Tensor& beta, OptionalScale /*scale*/,
                             const OptionalTensor& initial, bool /*normalises*/,
                             const OptionalTensor& bounds) {
    const DeltaTokens tokens{q, k, v, g, beta};
    if (const char* reason = tokens.refusal(bounds)) return reason;
    return tokens.state_refusal(initial, sequence_count(q, bounds));
  }

  static Result run(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                    const Tensor& beta, OptionalScale scale, const OptionalTensor& initial,
                    bool normalises, const OptionalTensor& bounds) {
    DeltaTokens tokens{q, k, v, g, beta};
    const SequenceTable table(q, bounds);
    const Tensor first = dense_as(initial, at::kFloat);
    const Tensor output = new_like(v);
    const Tensor last = tokens.new_state(table);
    linear_attention::Args args{tokens.inputs(table, data_or_null<float>(first), scale, normalises),
                                data_or_null(output), data_or_null<float>(last)};
    if constexpr (Keeps) {
      const size_t bytes = call.variant() ? 0 : record_bytes(args.inputs, call.facts());
      const Tensor records = new_tensor({static_cast<int64_t>(bytes)}, at::kByte);
      args.inputs.records = data_or_null(records);
      call.run(args, linear_attention::kVariants);
      return {output, last, records};
    } else {
      call.run(args, linear_attention::kVariants);
      return {output, last};
    }
  }
};

struct DeltaRuleKeeping : DeltaRuleOp<DeltaRuleKeeping, TensorTriple, true> {
  static constexpr const char* kName = "_gated_delta_rule_keeping";
  static constexpr bool kDifferentiable = false;

  template <class... Arguments>
  static const char* shown_as(const Arguments&... /*arguments*/) {
    return "gated_delta_rule";
  }
};

struct DeltaRule : DeltaRuleOp<DeltaRule, TensorPair, false> {
  static constexpr const char* kName = "gated_delta_rule";

  static TensorPair forward(Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                            const Tensor& g, const Tensor& beta, OptionalScale scale,
                            const OptionalTensor& initial, bool normalises,
                            const OptionalTensor& bounds, VariantName variant) {
    Tensor output;
    Tensor last;
    Tensor records;
    // The records' size depends on the GPU and on the backend, so no traced graph has them.
    if (at::areAnyTensorSubclassLike({q, k, v, g, beta})) {
      std::tie(output, last) = call(q, k, v, g, beta, scale, initial, normalises, bounds, variant);
    } else {
      std::tie(output, last, records) =
          DeltaRuleKeeping::call(q, k, v, g, beta, scale, initial, normalises, bounds, variant);
    }
    // Training seldom uses the final states, and zeros for them would be 64 KiB a head.
    context.set_materialize_grads(false);
    context.save_for_backward(
        {q, k, v, g, beta, initial.value_or(Tensor()), bounds.value_or(Tensor()), records});
    context.saved_data["scale"] = scale;
    context.saved_data["normalises"] = normalises;
    return {output, last};
  }

  static Gradients backward(Context& context, const Gradients& grads) {
    const auto saved = context.get_saved_variables();
    const auto [of_q, of_k, of_v, of_g, of_beta, of_initial] = DeltaRuleBackward::call(
        grads[0].defined() ? grads[0] : at::zeros_like(saved[2]), if_defined(grads[1]),
        if_defined(saved[7]), saved[0], saved[1], saved[2], saved[3], saved[4],
        context.saved_data["scale"].toOptional<double>(), if_defined(saved[5]),
        context.saved_data["normalises"].toBool(), if_defined(saved[6]), saved_variant(context));
    return {of_q, of_k, of_v, of_g, of_beta, Tensor(), of_initial};
  }
};

struct DeltaStep
    : Op<DeltaStep, Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                           const Tensor&, const Tensor&, const Tensor&, OptionalScale, bool,
                           const OptionalTensor&, const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "gated_delta_step";
  static constexpr const char* kWithoutBackward = "its gradients come from PyTorch";

  static const char* refusal(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                             const Tensor& beta, const Tensor& states, const Tensor& slots,
                             OptionalScale /*scale*/, bool /*normalises*/,
                             const OptionalTensor& bounds, const OptionalTensor& log_rate,
                             const OptionalTensor& bias) {
    const bool has_ranks = q.dim() == 3 && k.dim() == 3 && v.dim() == 3 && g.dim() == 2 &&
                           beta.dim() == 2 && states.dim() == 4;
    if (!has_ranks || log_rate.has_value() != bias.has_value()) return kShapesDiffer;
    if (states.dtype() != at::kFloat) return "the states are not float32";
    for (const OptionalTensor& parameter : {log_rate, bias}) {
      if (const char* reason = refusal_beside(q, parameter)) return reason;
      if (parameter && !may_equal(parameter->sym_sizes(), {v.sym_size(1)})) return kShapesDiffer;
    }
    return indices_refusal(q, slots, 1);
  }

  static Tensor run(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                    const Tensor& beta, const Tensor& states, const Tensor& slots,
                    OptionalScale scale, bool normalises, const OptionalTensor& bounds,
                    const OptionalTensor& log_rate, const OptionalTensor& bias) {
    const auto batch = [&](const Tensor& tensor) { return as_samples(tensor, bounds); };
    DeltaTokens tokens{batch(q), batch(k), batch(v), batch(g), batch(beta)};
    if (const char* reason = tokens.refusal(bounds)) throw Declined{reason};
    if (const char* reason = tokens.state_refusal(states, states.size(0))) throw Declined{reason};
    SequenceTable table(tokens.query, bounds);
    auto* in_place = static_cast<float*>(table.use_slots(states, slots));
    const Tensor output = new_like(v);
    linear_attention::Args args{tokens.inputs(table, in_place, scale, normalises),
                                data_or_null(output), in_place};
    const Tensor rates = log_rate ? log_rate->contiguous() : Tensor();
    const Tensor biases = bias ? bias->contiguous() : Tensor();
    if (log_rate) {
      args.gate_parameters = {data_or_null(rates), data_or_null(biases),
                              dtype_of(rates.scalar_type()), dtype_of(biases.scalar_type())};
    }
    call.run(args, linear_attention::kVariants);
    return output;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<DeltaRule, DeltaRuleKeeping, DeltaRuleBackward, DeltaStep>(library);
}

}  // namespace warpsmith::binding
