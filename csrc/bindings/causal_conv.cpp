#include "kernels/linear_attention/causal_conv.h"

#include <ATen/ops/zeros_like.h>

#include "bindings/reduction.h"
#include "bindings/sequences.h"

namespace warpsmith::binding {
namespace {

using linear_attention::kTaps;

// A call on [B, T, C].
struct CausalFilter {
  Tensor input;
  Tensor weight;
  OptionalTensor bias;
  OptionalName activation;

  const char* refusal(const OptionalTensor& bounds) const {
    for (const OptionalTensor& tensor : {OptionalTensor(input), OptionalTensor(weight), bias}) {
      if (const char* reason = refusal_beside(input, tensor)) return reason;
    }
    if (activation && *activation != "silu") return "the activation is unknown";
    const bool fits = input.dim() == 3 && weight.dim() == 2 &&
                      may_equal(weight.sym_size(0), input.sym_size(2)) &&
                      TORCH_GUARD_OR_TRUE(weight.sym_size(1).sym_gt(0)) &&
                      (!bias || may_equal(bias->sym_sizes(), {input.sym_size(2)}));
    if (!fits) return kShapesDiffer;
    if (TORCH_GUARD_OR_FALSE(weight.sym_size(1).sym_gt(kTaps))) return "the filter has over 4 taps";
    return bounds_refusal(input, bounds);
  }

  const char* state_refusal(const OptionalTensor& state, const c10::SymInt& count) const {
    if (!state) return nullptr;
    if (state->device() != input.device()) return kDifferentDevices;
    const bool fits =
        state->dtype() == input.dtype() &&
        may_equal(state->sym_sizes(), {count, weight.sym_size(1) - 1, input.sym_size(2)});
    return fits ? nullptr : "a state does not have the input's dtype, or its shape does not fit";
  }

  linear_attention::ConvArgs args(const SequenceTable& table, const void* initial_state) {
    input = in_packs(input, linear_attention::kConvPack);
    weight = weight.contiguous();
    if (bias) bias = bias->contiguous();
    return {view_of(input), view_of(weight), bias ? view_of(*bias) : TensorView{},
            table.get(),    initial_state,   activation.has_value()};
  }
};

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

struct CausalConvBackward
    : Op<CausalConvBackward, FourTensors(const Tensor&, const OptionalTensor&, const Tensor&,
                                         const Tensor&, const OptionalTensor&, OptionalName,
                                         const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "_causal_conv1d_backward";

  static const char* refusal(const Tensor& of_output, const OptionalTensor& of_state,
                             const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                             OptionalName activation, const OptionalTensor& initial,
                             const OptionalTensor& bounds) {
    const CausalFilter filter{input, weight, bias, activation};
    if (const char* reason = filter.refusal(bounds)) return reason;
    if (const char* reason = refusal_beside(input, of_output)) return reason;
    const c10::SymInt count = sequence_count(input, bounds);
    if (const char* reason = filter.state_refusal(of_state, count)) return reason;
    return filter.state_refusal(initial, count);
  }

  static FourTensors run(Call& call, const Tensor& of_output, const OptionalTensor& of_state,
                         const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         OptionalName activation, const OptionalTensor& initial,
                         const OptionalTensor& bounds) {
    if (of_output.sizes() != input.sizes()) throw Declined{kShapesDiffer};
    CausalFilter filter{input, weight, bias, activation};
    const SequenceTable table(input, bounds);
    const Tensor first = dense_as(initial, input.scalar_type());
    const Tensor of_last = dense_as(of_state, input.scalar_type());
    const Tensor grad = in_packs(of_output, linear_attention::kConvPack);
    const Tensor of_input = new_like(input);
    const Tensor of_first = initial ? new_like(first) : nothing();
    const int64_t channels = input.size(2);
    const Tensor parts = new_tensor(
        {table.get().pieces(linear_attention::kConvGradientRun), kTaps + 1, channels}, at::kFloat);
    linear_attention::ConvArgs args = filter.args(table, data_or_null(first));
    args.output = data_or_null(of_input);
    args.final_state = data_or_null(of_first);
    args.of_output = view_of(grad);
    args.of_final_state = data_or_null(of_last);
    args.of_parameters = data_or_null<float>(parts);
    call.run(args, linear_attention::kPackVariants);

    const Tensor sums = sum_to_sizes(parts, {kTaps + 1, channels});
    const Tensor of_weight =
        new_like(weight).copy_(sums.slice(0, kTaps - weight.size(1), kTaps).t());
    return {of_input, of_weight, bias ? new_like(*bias).copy_(sums[kTaps]) : nothing(), of_first};
  }
};

struct CausalConv
    : Op<CausalConv, TensorPair(const Tensor&, const Tensor&, const OptionalTensor&, OptionalName,
                                const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "causal_conv1d";

  static const char* refusal(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                             OptionalName activation, const OptionalTensor& initial,
                             const OptionalTensor& bounds) {
    const CausalFilter filter{input, weight, bias, activation};
    if (const char* reason = filter.refusal(bounds)) return reason;
    return filter.state_refusal(initial, sequence_count(input, bounds));
  }

  static TensorPair run(Call& call, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, OptionalName activation,
                        const OptionalTensor& initial, const OptionalTensor& bounds) {
    CausalFilter filter{input, weight, bias, activation};
    const SequenceTable table(input, bounds);
    const Tensor first = dense_as(initial, input.scalar_type());
    const Tensor output = new_like(input);
    const Tensor last =
        new_tensor({table.get().count, weight.size(1) - 1, input.size(2)}, input.scalar_type());
    linear_attention::ConvArgs args = filter.args(table, data_or_null(first));
    args.output = data_or_null(output);
    args.final_state = data_or_null(last);
    call.run(args, linear_attention::kPackVariants);
    return {output, last};
  }

  static void save(Context& context, const TensorPair& /*outputs*/, const Tensor& input,
                   const Tensor& weight, const OptionalTensor& bias, OptionalName activation,
                   const OptionalTensor& initial, const OptionalTensor& bounds) {
    context.set_materialize_grads(false);
    context.save_for_backward({input, weight, bias.value_or(Tensor()), initial.value_or(Tensor()),
                               bounds.value_or(Tensor())});
    context.saved_data["has_silu"] = activation.has_value();
  }

  static Gradients backward(Context& context, const Gradients& grads) {
    const auto saved = context.get_saved_variables();
    const auto [of_input, of_weight, of_bias, of_initial] = CausalConvBackward::call(
        grads[0].defined() ? grads[0] : at::zeros_like(saved[0]), if_defined(grads[1]), saved[0],
        saved[1], if_defined(saved[2]),
        context.saved_data["has_silu"].toBool() ? OptionalName("silu") : std::nullopt,
        if_defined(saved[3]), if_defined(saved[4]), saved_variant(context));
    return {of_input, of_weight, of_bias, Tensor(), of_initial};
  }
};

struct CausalConvStep
    : Op<CausalConvStep, Tensor(const Tensor&, const Tensor&, const OptionalTensor&, const Tensor&,
                                const Tensor&, OptionalName, const OptionalTensor&)> {
  static constexpr const char* kName = "causal_conv1d_step";
  static constexpr const char* kWithoutBackward = "its gradients come from PyTorch";

  static const char* refusal(const Tensor& input, const Tensor& /*weight*/,
                             const OptionalTensor& /*bias*/, const Tensor& states,
                             const Tensor& slots, OptionalName /*activation*/,
                             const OptionalTensor& /*bounds*/) {
    return input.dim() == 2 && states.dim() == 3 ? indices_refusal(input, slots, 1) : kShapesDiffer;
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& weight,
                    const OptionalTensor& bias, const Tensor& states, const Tensor& slots,
                    OptionalName activation, const OptionalTensor& bounds) {
    CausalFilter filter{as_samples(input, bounds), weight, bias, activation};
    if (const char* reason = filter.refusal(bounds)) throw Declined{reason};
    if (const char* reason = filter.state_refusal(states, states.size(0))) throw Declined{reason};
    SequenceTable table(filter.input, bounds);
    void* in_place = table.use_slots(states, slots);
    const Tensor output = new_like(input);
    linear_attention::ConvArgs args = filter.args(table, in_place);
    args.output = data_or_null(output);
    args.final_state = in_place;
    call.run(args, linear_attention::kPackVariants);
    return output;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<CausalConv, CausalConvBackward, CausalConvStep>(library);
}

}  // namespace warpsmith::binding
