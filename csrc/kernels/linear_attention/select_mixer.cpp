#include <cmath>

#include "kernels/linear_attention/mixer.h"

namespace warpsmith::linear_attention {

Selection<MixerPlan> select(const MixerArgs& args, const DeviceFacts& facts,
                            std::optional<Mixing> /*variant*/) {
  const TensorView& input = args.input;
  const TensorView& gate = args.gate;
  if (input.rank() != 2 || gate.rank() != 3 || args.filter.rank() != 2)
    return Refusal{"the input, the gate or the filter has another rank"};
  const Dims heads{input.sizes[0], gate.sizes[1]};
  if (args.log_decay.sizes != heads || args.beta.sizes != heads || gate.sizes[0] != heads[0] ||
      args.sequences.count != heads[0] || args.filter.sizes[0] != input.sizes[1] ||
      args.norm_weight.count() != gate.sizes[2])
    return Refusal{"the shapes do not fit each other"};
  for (const TensorView* view : {&input, &gate, &args.log_decay, &args.beta}) {
    if (view->dtype != input.dtype || !is_floating(view->dtype))
      return Refusal{"the tokens do not have one floating dtype"};
  }
  if (input.strides[1] != 1 || gate.strides[2] != 1 || !args.filter.is_contiguous() ||
      !args.norm_weight.is_contiguous() || !is_aligned(args.states, kVectorBytes))
    return Refusal{"a tensor is not contiguous or aligned"};
  const int64_t width = gate.sizes[2];
  if (smaller(args.key_width, width) < 1 || larger(args.key_width, width) > kWidestMixedHead ||
      width % 4 != 0 || args.filter.sizes[1] < 1 || args.filter.sizes[1] > kTaps)
    return Refusal{"a head or the filter is too wide, or the values are not in fours"};
  const int64_t of_keys = input.sizes[1] - heads[1] * width;
  const int64_t key_heads = of_keys / (2 * args.key_width);
  if (key_heads < 1 || of_keys % (2 * args.key_width) != 0 || heads[1] % key_heads != 0 ||
      input.sizes[1] > (1 << 20))
    return Refusal{"the channels do not split into heads"};

  MixerPlan plan;
  MixerProblem& problem = plan.problem;
  Problem& rule = problem.rule;
  rule.sequences = args.sequences;
  rule.heads = static_cast<int>(heads[1]);
  rule.group = static_cast<int>(heads[1] / key_heads);
  rule.key_width = static_cast<int>(args.key_width);
  rule.value_width = static_cast<int>(width);
  rule.scale = 1 / std::sqrt(static_cast<float>(args.key_width));
  const auto heads_of = [](const TensorView& view) -> Heads {
    return {view.data, view.dtype, view.strides[0], 0, view.strides[1]};
  };
  rule.value = heads_of(input);
  rule.log_decay = heads_of(args.log_decay);
  rule.beta = heads_of(args.beta);
  rule.gate_parameters = args.gate_parameters;
  rule.output = Heads::dense(args.output, input.dtype, 1, heads[1], width);
  rule.final_state = args.states;
  problem.gate = heads_of(gate);
  problem.filter = {args.filter.data, args.filter.dtype};
  problem.norm_weight = {args.norm_weight.data, args.norm_weight.dtype};
  problem.width = static_cast<int>(args.filter.sizes[1]);
  problem.channels = static_cast<int>(input.sizes[1]);
  problem.epsilon = args.epsilon;
  problem.conv_states = args.conv_states;
  // A block on every SM, idle or not, keeps the next kernel's blocks from falling two to one.
  plan.blocks = heads[0] * key_heads;
  if (plan.blocks > 0 && facts.has_dependent_launch())
    plan.blocks = larger<int64_t>(plan.blocks, facts.sm_count);
  return plan;
}

}  // namespace warpsmith::linear_attention
