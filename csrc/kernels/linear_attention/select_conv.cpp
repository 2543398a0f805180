#include "kernels/linear_attention/causal_conv.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {
namespace {

bool has_channels(const TensorView& view) {
  return view.rank() == 3 && (view.strides[2] == 1 || view.sizes[2] == 1 || view.count() == 0);
}

const char* complaint_about(const ConvArgs& args) {
  const TensorView& input = args.input;
  const TensorView& weight = args.weight;
  if (!has_channels(input)) return "the input is not [B, T, C] with contiguous channels";
  if (!is_floating(input.dtype) || !is_floating(weight.dtype) || !is_floating(args.bias.dtype))
    return "a dtype is not float32, float16 or bfloat16";
  const int64_t channels = input.sizes[2];
  if (weight.rank() != 2 || weight.sizes[0] != channels || !weight.is_contiguous() ||
      (args.bias.data != nullptr && (args.bias.count() != channels || !args.bias.is_contiguous())))
    return "the weight and the bias are not a contiguous [C, width] and [C]";
  if (weight.sizes[1] < 1 || weight.sizes[1] > kTaps) return "the filter does not have 1 to 4 taps";
  if (larger(larger(input.sizes[0], input.sizes[1]), channels) > kMostTokens)
    return "there are more than 2^30 samples, tokens or channels";
  if (args.sequences.tokens != input.sizes[1] || args.sequences.samples() != input.sizes[0])
    return "the sequences are not those of the input";
  const auto& grad = args.of_output;
  if (grad && (!has_channels(*grad) || grad->sizes != input.sizes || grad->dtype != input.dtype))
    return "the output's gradient is not laid out as an input is";
  return grad && args.sequences.slots != nullptr ? "states in slots have no gradients" : nullptr;
}

bool splits_into_packs(const ConvArgs& args) {
  const int bytes = kConvPack * size_of(args.input.dtype);
  bool fits = args.input.sizes[2] % kConvPack == 0;
  for (const TensorView& view : {args.input, args.of_output.value_or(args.input)}) {
    for (int dim = 0; dim < 2; ++dim)
      fits = fits && (view.sizes[dim] == 1 || view.strides[dim] % kConvPack == 0);
    fits = fits && is_aligned(view.data, bytes);
  }
  const void* const others[] = {args.initial_state, args.output, args.final_state,
                                args.of_final_state};
  for (const void* data : others) fits = fits && is_aligned(data, bytes);
  return fits;
}

Heads rows_of(const TensorView& view) {
  return {view.data, view.dtype, view.strides[0], view.strides[1]};
}

}  // namespace

Selection<ConvPlan> select(const ConvArgs& args, const DeviceFacts& /*facts*/,
                           std::optional<Packs> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const bool has_packs = splits_into_packs(args);
  ConvPlan plan;
  plan.variant = variant.value_or(has_packs ? Packs::kVectorized : Packs::kScalar);
  if (plan.variant == Packs::kVectorized && !has_packs)
    return Refusal{"the channels do not split into aligned fours"};
  plan.is_gradient = args.of_output.has_value();

  const TensorView& input = args.input;
  ConvProblem& problem = plan.problem;
  problem.sequences = args.sequences;
  problem.channels = static_cast<int>(input.sizes[2]);
  problem.width = static_cast<int>(args.weight.sizes[1]);
  const int64_t in_block = plan.variant == Packs::kScalar ? kConvThreads : kConvThreads * kConvPack;
  problem.blocks_across = static_cast<int>(ceil_div(problem.channels, in_block));
  problem.has_silu = args.has_silu;
  problem.input = rows_of(input);
  problem.weight = {args.weight.data, args.weight.dtype};
  problem.bias = {args.bias.data, args.bias.dtype};
  problem.initial_state = args.initial_state;
  problem.output = Heads::dense(args.output, input.dtype, input.sizes[1], 1, problem.channels);
  problem.final_state = args.final_state;
  problem.of_output = rows_of(args.of_output.value_or(input));
  problem.of_final_state = args.of_final_state;
  problem.of_parameters = args.of_parameters;
  plan.blocks =
      args.sequences.pieces(plan.is_gradient ? kConvGradientRun : kConvRun) * problem.blocks_across;
  if (plan.blocks > kMaxBlocks) return Refusal{"there are more tokens than a grid holds"};
  return plan;
}

}  // namespace warpsmith::linear_attention
