#include "kernels/projection/weights.h"
#include "kernels/quantized/to_fp8.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::to_fp8 {

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (!facts.has_fp8_mma()) return Refusal{"fp8 products need Ada or later, and code built for it"};
  if (args.inputs.empty()) return Refusal{"there is no input"};
  const TensorView& first = args.inputs[0];
  Plan plan{Variant::kRows, first.dtype};
  for (int i = 0; i < args.inputs.size(); ++i) {
    const TensorView& input = args.inputs[i];
    if (size_of(input.dtype) != 2 || !is_floating(input.dtype))
      return Refusal{"it takes float16 and bfloat16"};
    if (!projection::is_matrix(input) || !projection::in_vectors(input) || input.sizes[1] % 8 != 0)
      return Refusal{"an input's rows are not whole, aligned 16-byte vectors"};
    if (input.dtype != first.dtype || !(input.sizes == first.sizes))
      return Refusal{"the inputs differ in dtype or in shape"};
    plan.inputs[i] = input.data;
    plan.pitches[i] = input.strides[0];
  }
  if (larger(first.sizes[0], first.sizes[1]) > projection::kLargest)
    return Refusal{"a dimension has more than 2^28 entries"};
  if (!is_aligned(args.norm.weight, kVectorBytes))
    return Refusal{"the norm's weight is not aligned"};
  plan.rows = static_cast<int>(first.sizes[0]);
  plan.columns = static_cast<int>(first.sizes[1]);
  plan.activation = args.activation;
  plan.norm = args.norm;
  plan.target = args.target;
  plan.transposed = args.transposed;

  const bool is_transposed = args.transposed.codes != nullptr;
  const bool needs_tiles =
      is_transposed || args.inputs.size() > 1 || args.target.scaling == Scaling::kBlock;
  const bool needs_rows = args.norm.weight != nullptr || args.target.scaling == Scaling::kRow;
  plan.variant = variant.value_or(needs_tiles ? Variant::kTiles : Variant::kRows);
  if (plan.variant == Variant::kRows) {
    if (needs_tiles) return Refusal{"a gate, a transposed copy and blocks need whole tiles"};
    plan.blocks = plan.rows;
    plan.threads = static_cast<int>(std::clamp<int64_t>(
        round_up(ceil_div(plan.columns, 16 * kHeldTurns), kWarpSize), kWarpSize, 512));
    return plan;
  }
  if (needs_rows || (is_transposed && args.transposed.scaling == Scaling::kRow))
    return Refusal{"a norm and a row's scale need whole rows"};
  plan.blocks = ceil_div(plan.rows, kRun) * ceil_div(plan.columns, kRun);
  plan.threads = 256;
  if (plan.blocks > kMaxBlocks) return Refusal{"a block for every tile is more than a grid holds"};
  return plan;
}

}  // namespace warpsmith::to_fp8
