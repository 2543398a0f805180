#include "kernels/projection/weights.h"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {
namespace {

constexpr int kBandTiles = 16;
constexpr int kFewestStepsInSlice = 4;

// Fills in the weights' rows and widths, or says why it cannot.
const char* read_weights(const Args& args, Weights& weights) {
  const int64_t depth = args.transposed ? args.output.sizes[1] : args.input.sizes[1];
  weights.group_shift = projection::group_shift(args.format, depth);
  if (weights.group_shift < 0) return "a group is not 32, 64, 128, ... weights or a row";
  weights.row_bytes = static_cast<int>(projection::row_bytes(args.format.bits, depth));
  weights.row_groups = static_cast<int>(ceil_div(depth, args.format.group_size));
  std::fill_n(weights.tile_starts, projection::kMostWeights, INT32_MAX);
  int tile_start = 0;
  for (int i = 0; i < args.weights.size(); ++i) {
    const projection::Weight& weight = args.weights[i];
    if (const char* reason = projection::weight_refusal(weight, args.format, depth)) return reason;
    if (is_floating(weight.values.dtype)) return "a weight is not codes";
    weights.rows[i] = projection::rows_of(weight, args.format.bits);
    if (weights.rows[i].count == 0) return "a weight has no rows";
    weights.widths[i] = args.transposed ? static_cast<int>(depth) : weights.rows[i].count;
    if (weights.gated && i > 0) continue;
    weights.tile_starts[i] = tile_start;
    weights.output_starts[i] = weights.output_pitch;
    tile_start += static_cast<int>(round_up(weights.widths[i], kTileOutputs));
    weights.output_pitch += weights.widths[i];
  }
  return nullptr;
}

bool shapes_fit(const Args& args, const Weights& weights) {
  const int count = args.weights.size();
  if (weights.gated && (count != 2 || weights.widths[0] != weights.widths[1])) return false;
  if (args.transposed && (count != 1 || args.input.sizes[1] != round_up(weights.rows[0].count, 8)))
    return false;
  return args.output.sizes == Dims{args.input.sizes[0], weights.output_pitch};
}

// The product is still as kMma has it: tokens by outputs.
Selection<Plan> describe(const Args& args) {
  const TensorView& input = args.input;
  const TensorView& output = args.output;
  const projection::Epilogue& work = args.epilogue;
  if (size_of(input.dtype) != 2 || !is_floating(input.dtype))
    return Refusal{"it takes float16 and bfloat16"};
  if (!projection::is_matrix(input) || !projection::in_vectors(input) || input.sizes[1] % 8 != 0 ||
      input.sizes[1] == 0 || input.sizes[0] > projection::kLargest ||
      (input.sizes[0] > 1 && input.strides[0] < input.sizes[1])) {
    return Refusal{"the input's rows are not whole, aligned vectors that hold something"};
  }
  if (output.rank() != 2 || output.dtype != input.dtype || !output.is_contiguous() ||
      !is_aligned(output.data, kVectorBytes) || !is_aligned(work.residual, kVectorBytes)) {
    return Refusal{"the output or the residual is not a contiguous, aligned matrix like the input"};
  }
  if (args.format.bits >= 16 || args.format.group_size <= 0 || args.weights.empty())
    return Refusal{"the weight is not quantised"};
  if (args.transposed && work.activates) return Refusal{"a gradient has no activation"};
  if (work.gated && !work.activates) return Refusal{"a gated product has an activation"};

  Plan plan;
  Weights& weights = plan.weights;
  weights.bits = args.format.bits;
  weights.is_fp8 = args.format.is_fp8;
  weights.gated = work.gated;
  weights.transposed = args.transposed;
  weights.are_settled = args.weights_are_settled;
  if (const char* reason = read_weights(args, weights)) return Refusal{reason};
  if (!shapes_fit(args, weights)) return Refusal{"the shapes do not fit each other"};
  if (ceil_div(input.sizes[0], 16) * ceil_div(weights.output_pitch, 32) > INT32_MAX / 4)
    return Refusal{"a block for every tile is more than a grid holds"};

  plan.input = input.data;
  plan.input_pitch = input.strides[0];
  plan.product.dtype = input.dtype;
  matmul::Problem& problem = plan.product.problem;
  problem.a = {input.data, input.strides[0], 1};
  problem.m = static_cast<int>(input.sizes[0]);
  problem.n = weights.output_pitch;
  problem.k = static_cast<int>(input.sizes[1]);
  problem.batches = 1;
  problem.epilogue = {output.data,   nullptr,         weights.rows[0].bias,
                      work.residual, work.activation, work.activates,
                      work.gated};
  return plan;
}

Selection<Plan> plan_mma(Plan plan, const DeviceFacts& facts) {
  Weights& weights = plan.weights;
  matmul::Plan& product = plan.product;
  matmul::Problem& problem = product.problem;
  if (!facts.has_mma(product.dtype)) return Refusal{"Turing's tensor cores take only float16"};
  if (weights.gated ? weights.rows[0].bias != nullptr || weights.rows[1].bias != nullptr ||
                          problem.epilogue.residual != nullptr
                    : weights.rows[1].count > 0) {
    return Refusal{"it takes one weight, or two that are gated and have nothing added"};
  }
  plan.variant = Variant::kMma;
  if (problem.m == 0 || problem.n == 0) return plan;
  const bool is_few = !weights.transposed && problem.m <= 2 * kMmaFewTokens;
  plan.tokens = is_few ? kMmaFewTokens : kMmaManyTokens;
  weights.depth = kChunkDepth;
  weights.tile = code_tile(weights.bits, kChunkDepth, weights.transposed, weights.group_shift);
  weights.word_pitch = 4 << weights.tile.word_shift;
  product.shared.stages = mma_stages(plan.tokens, facts.code_capability);
  product.shared.stage_bytes = mma_stage_bytes(plan.tokens, weights.bits);
  const int block_bytes =
      product.shared.stages * product.shared.stage_bytes + facts.reserved_bytes();
  const int resident = facts.sm_count * smaller(facts.shared_bytes_per_sm / block_bytes,
                                                mma_blocks_an_sm(plan.tokens));

  Tiling& tiling = problem.tiling;
  tiling = {plan.tokens, kTileOutputs / (weights.gated ? 2 : 1), 1, 1,
            static_cast<int>(ceil_div(problem.k, kChunkDepth))};
  tiling.cover(1, problem.m, problem.n, kBandTiles);
  if (const int tail = tiling.patches % resident; tail > 0)
    tiling.split_last(tail, smaller(resident / tail, tiling.steps / kFewestStepsInSlice));
  product.blocks = tiling.jobs();
  plan.workspace_bytes =
      sizeof(float) * tiling.split_tiles() * tiling.slices * plan.tokens * kTileOutputs;
  return plan;
}

Selection<Plan> plan_hopper(Plan plan, const DeviceFacts& facts) {
  const Weights& weights = plan.weights;
  if (!facts.has_hopper_kernels)
    return Refusal{"wgmma needs a Hopper GPU and a library built for 9.0a"};
  if (weights.is_fp8 && !weights.transposed) return Refusal{"it does not unpack fp8 weights"};
  matmul::Problem& problem = plan.product.problem;
  if (problem.m == 0 || problem.n == 0) return plan;
  problem.n = problem.m;
  problem.m = 0;
  for (const int width : weights.widths)
    problem.m += static_cast<int>(round_up(width, weights.gated ? kHalfLines : kTileOutputs));
  plan_wgmma(plan, fastest_choice(plan, facts), facts);
  return plan;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const auto described = describe(args);
  if (!described) return described;
  if (variant != Variant::kMma) {
    const auto planned = plan_hopper(described.plan(), facts);
    if (planned || variant) return planned;
  }
  return plan_mma(described.plan(), facts);
}

}  // namespace warpsmith::quantized
