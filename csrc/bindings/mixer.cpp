// The private op that is a linear attention layer's part of a decoding step.
#include "kernels/linear_attention/mixer.h"

#include "bindings/sequences.h"
#include "bindings/step_op.h"

namespace warpsmith::binding {
namespace {

struct Mix : StepOp<Mix, Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                const Tensor&, const Tensor&, const Tensor&, const Tensor&, double,
                                const Tensor&, const Tensor&, const Tensor&)> {
  static constexpr const char* kName = "_mix";

  static Tensor run(Call& call, const Tensor& input, const Tensor& gate, const Tensor& g,
                    const Tensor& beta, const Tensor& filter, const Tensor& log_rate,
                    const Tensor& bias, const Tensor& norm_weight, double epsilon,
                    const Tensor& conv_states, const Tensor& states, const Tensor& slots) {
    for (const Tensor* each : {&input, &gate, &g, &beta, &filter, &log_rate, &bias, &norm_weight}) {
      if (const char* reason = refusal_beside(input, *each)) throw Declined{reason};
    }
    if (const char* reason = indices_refusal(input, slots, 1)) throw Declined{reason};
    if (input.dim() != 2 || gate.dim() != 3 || filter.dim() != 2 || states.dim() != 4)
      throw Declined{kShapesDiffer};
    const int64_t heads = gate.size(1);
    const int64_t count = states.size(0);
    const auto by_head = [&](const Tensor& parameter) {
      return dense_data(parameter, input, parameter.scalar_type(), {heads});
    };
    SequenceTable table(as_samples(input, std::nullopt), std::nullopt);
    table.use_slots(states, slots);
    const Tensor output = new_like(gate);
    call.run(
        linear_attention::MixerArgs{
            view_of(input),
            view_of(gate),
            view_of(g),
            view_of(beta),
            view_of(filter),
            {by_head(log_rate), by_head(bias), dtype_of(log_rate.scalar_type()),
             dtype_of(bias.scalar_type())},
            view_of(norm_weight),
            static_cast<float>(epsilon),
            states.size(2),
            table.get(),
            dense_data(conv_states, input, input.scalar_type(),
                       {count, filter.size(1) - 1, input.size(1)}),
            dense_data<float>(states, input, at::kFloat,
                              {count, heads, states.size(2), gate.size(2)}),
            data_or_null(output)},
        linear_attention::kMixerVariants);
    return output;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Mix>(library);
}

}  // namespace warpsmith::binding
