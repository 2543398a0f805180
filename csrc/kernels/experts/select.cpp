// The kernel and the tiles for a grouped product. The groups' sizes are not known here, only their
// mean.
#include "kernels/experts/shapes.h"
#include "kernels/experts/stack.h"
#include "kernels/projection/weights.h"
#include "kernels/quantized/shapes.h"

namespace warpsmith::experts {
namespace {

constexpr int kBandRows = 2048;

bool is_matrix_of(const TensorView& view, DType dtype) {
  return projection::is_matrix(view) && view.dtype == dtype &&
         view.sizes[1] <= projection::kLargest;
}

// A lone row may have any stride, which TMA would refuse.
SortedRows rows_of(const TensorView& view, const int* tokens = nullptr) {
  return {view.data, view.sizes[0] > 1 ? view.strides[0] : view.sizes[1], tokens};
}

// Sets the tiling, and a block for each tile that there could be.
Selection<Plan> tiled_by(Plan plan, Variant variant, matmul::TileSize tile, int cluster = 1) {
  Problem& problem = plan.problem;
  GroupTiling& tiling = problem.tiling;
  tiling = {tile.rows, problem.is_split() ? tile.columns / 2 : tile.columns, cluster};
  tiling.across = static_cast<int>(ceil_div(problem.columns(), tiling.tile_columns));
  tiling.band_patches = kBandRows / (tile.rows * cluster);
  tiling.per_band = Divisor(int64_t{tiling.band_patches} * tiling.across);
  problem.step_depth = tile.depth;
  const int64_t partial = smaller(problem.groups + int{problem.fills_rest}, problem.rows);
  const int64_t down = plan.is_gradient ? problem.groups * ceil_div(problem.m, tile.rows)
                                        : (problem.rows + partial * (tile.rows - 1)) / tile.rows;
  plan.variant = plan.kernel = variant;
  plan.blocks = down * tiling.across;
  if (plan.blocks > INT32_MAX / 2)
    return Refusal{"a block for every tile is more than a grid holds"};
  return plan;
}

// The other kernels store a gradient's results as they are, so the operands change places instead.
Plan with_plain_output(Plan plan) {
  Problem& problem = plan.problem;
  if (!problem.is_transposed) return plan;
  std::swap(problem.a, problem.b);
  std::swap(problem.m, problem.n);
  problem.is_transposed = false;
  return plan;
}

bool is_in_vectors(const SortedRows& rows, int width) {
  return is_aligned(rows.data, kVectorBytes) && rows.pitch % 8 == 0 && rows.pitch >= width &&
         rows.pitch <= projection::kLargest && width % 8 == 0;
}

const char* tensor_cores_refusal(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  if (size_of(plan.dtype) != 2) return "it takes float16 and bfloat16";
  if (!facts.has_mma(plan.dtype)) return "Turing's tensor cores take only float16";
  if (problem.rows == 0 || problem.groups == 0 || (plan.is_gradient ? problem.m : problem.k) == 0)
    return "there is nothing to multiply";
  const int64_t* strides = problem.weight_strides;
  const bool has_weight_in_vectors =
      plan.is_quantized() ||
      (is_aligned(problem.weight, kVectorBytes) && strides[0] % 8 == 0 && strides[0] > 0 &&
       (strides[2] == 1 ? is_in_vectors({nullptr, strides[1]}, problem.k)
                        : strides[1] == 1 && is_in_vectors({nullptr, strides[2]}, problem.n)));
  const bool is_whole =
      is_in_vectors(problem.a, plan.is_gradient ? problem.m : problem.k) &&
      (plan.is_gradient ? is_in_vectors(problem.b, problem.n) : has_weight_in_vectors) &&
      problem.n % (problem.gated ? 16 : 8) == 0 && is_aligned(problem.output, kVectorBytes) &&
      is_aligned(problem.kept, kVectorBytes) && is_aligned(problem.bias, kVectorBytes);
  return is_whole ? nullptr : "the rows are not whole, aligned 16-byte vectors";
}

Selection<Plan> plan_quantized(Plan plan) {
  const Problem& problem = plan.problem;
  const Codes& codes = plan.codes;
  const int depth = codes.transposed ? problem.n : problem.k;
  quantized::Weights& weights = plan.weights;
  weights.group_shift = projection::group_shift(codes.format, depth);
  if (weights.group_shift < 0) return Refusal{"a group is not 32, 64, 128, ... weights or a row"};
  weights.rows[0] = weights.rows[1] = codes.rows;
  weights.batch_rows = codes.transposed ? problem.k : problem.n;
  weights.gated = problem.is_split();
  if (weights.gated) {
    projection::Rows& ups = weights.rows[1];
    ups.values += problem.n / 2 * ups.pitch;
    ups.groups += problem.n / 2 * ups.groups_pitch;
    ups.count -= problem.n / 2;
  }
  weights.tile_starts[1] = weights.tile_starts[2] = INT32_MAX;
  weights.bits = codes.format.bits;
  weights.is_fp8 = codes.format.is_fp8;
  weights.transposed = codes.transposed;
  weights.row_bytes = static_cast<int>(projection::row_bytes(weights.bits, depth));
  weights.row_groups = static_cast<int>(ceil_div(depth, codes.format.group_size));
  weights.depth = quantized::kChunkDepth;
  weights.tile =
      quantized::code_tile(weights.bits, weights.depth, codes.transposed, weights.group_shift);
  weights.word_pitch = 4 << weights.tile.word_shift;
  const bool is_few = !codes.transposed && problem.rows <= int64_t{problem.groups} * 48;
  const int tokens = is_few ? quantized::kMmaFewTokens : quantized::kMmaManyTokens;
  return tiled_by(plan, Variant::kMma, {tokens, quantized::kTileOutputs, weights.depth});
}

Selection<Plan> plan_mma(Plan plan, const DeviceFacts& facts) {
  if (const char* reason = tensor_cores_refusal(plan, facts)) return Refusal{reason};
  plan.capability = facts.code_capability;
  if (plan.is_quantized()) return plan_quantized(plan);
  return tiled_by(with_plain_output(plan), Variant::kMma,
                  matmul::mma_shape(plan.capability).tile(2));
}

Selection<Plan> plan_wgmma(Plan plan, const DeviceFacts& facts) {
  if (!facts.has_hopper_kernels)
    return Refusal{"wgmma needs a Hopper GPU and a library built for 9.0a"};
  if (const char* reason = tensor_cores_refusal(plan, facts)) return Refusal{reason};
  if (plan.is_quantized()) return Refusal{"it does not unpack quantised weights"};
  const int cluster = smaller(facts.cluster_blocks, 2);
  const matmul::TileSize tile{kWgmmaShape.rows(), kWgmmaShape.columns, matmul::kWgmmaDepth};
  const auto tiled = tiled_by(plan, Variant::kWgmma, tile, cluster);
  if (!tiled) return tiled;
  plan = tiled.plan();
  plan.blocks =
      smaller<int64_t>(round_up(plan.blocks, cluster), facts.sm_count - facts.sm_count % cluster);
  return plan;
}

Selection<Plan> choose(const Plan& plan, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (variant == Variant::kLoop || variant == Variant::kGrouped) {
    if (plan.problem.gated) return Refusal{"it has no gate"};
    const auto fastest = choose(plan, facts, std::nullopt);
    if (!fastest) return fastest;
    Plan step = fastest.plan();
    step.variant = *variant;
    return step;
  }
  if (variant.value_or(Variant::kWgmma) == Variant::kWgmma) {
    if (auto planned = plan_wgmma(plan, facts); planned || variant) return planned;
  }
  if (variant != Variant::kTiled) {
    if (auto planned = plan_mma(plan, facts); planned || variant) return planned;
  }
  if (plan.problem.gated) return Refusal{"only the tensor cores' kernels have a gate"};
  return tiled_by(with_plain_output(plan), Variant::kTiled, kTiledTile);
}

constexpr Refusal kDoNotFit{"the shapes or dtypes do not fit each other"};
constexpr Refusal kTooManyRows{"there are more than 63 million rows"};

}  // namespace

Selection<Plan> select(const ProductArgs& args, const DeviceFacts& facts,
                       std::optional<Variant> variant) {
  const TensorView& input = args.input;
  const TensorView& output = args.output;
  const TensorView& values = args.weight.values;
  if (!is_floating(input.dtype) || !is_matrix_of(input, input.dtype) ||
      !is_matrix_of(output, input.dtype) || !output.is_contiguous())
    return kDoNotFit;
  const int64_t n = output.sizes[1] * (args.gate ? 2 : 1);
  const int64_t k = input.sizes[1];
  if (const char* reason = stack_refusal(args.weight, input.dtype, args.transposed ? n : k))
    return Refusal{reason};
  if (values.sizes[1] != (args.transposed ? k : n) ||
      (args.gate && (args.transposed || args.fills_rest)) ||
      (args.tokens == nullptr && input.sizes[0] != output.sizes[0])) {
    return kDoNotFit;
  }
  if (output.sizes[0] > kMostRows) return kTooManyRows;

  Plan plan;
  plan.dtype = input.dtype;
  Problem& problem = plan.problem;
  problem.a = rows_of(input, args.tokens);
  problem.sizes = args.sizes;
  problem.groups = static_cast<int>(values.sizes[0]);
  problem.rows = static_cast<int>(output.sizes[0]);
  problem.n = static_cast<int>(n);
  problem.k = static_cast<int>(k);
  problem.weight = values.data;
  problem.weight_strides[0] = problem.groups > 1 ? values.strides[0] : n * k;
  problem.weight_strides[1] = values.strides[args.transposed ? 2 : 1];
  problem.weight_strides[2] = values.strides[args.transposed ? 1 : 2];
  problem.bias = args.bias;
  problem.gated = args.gate.has_value();
  problem.gate = args.gate.value_or(Gate());
  problem.output = output.data;
  problem.kept = args.gate ? args.kept : nullptr;
  problem.fills_rest = args.fills_rest;
  if (const auto matrix = as_matrix(args.weight); matrix && args.weight.is_quantized())
    plan.codes = {projection::rows_of(*matrix, args.weight.format.bits), args.weight.format,
                  args.transposed};
  if (output.count() > 0) return choose(plan, facts, variant);
  plan.variant = variant.value_or(Variant::kTiled);
  return plan;
}

Selection<Plan> select(const GradientArgs& args, const DeviceFacts& facts,
                       std::optional<Variant> variant) {
  const TensorView& output = args.output;
  if (!is_floating(output.dtype) || !is_matrix_of(args.left, output.dtype) ||
      !is_matrix_of(args.right, output.dtype) || output.rank() != 3)
    return kDoNotFit;
  const int64_t groups = output.sizes[0];
  const int64_t m = args.left.sizes[1];
  const int64_t n = args.right.sizes[1];
  const TensorView swapped{output.data,
                           output.dtype,
                           {groups, n, m},
                           {output.strides[0], output.strides[2], output.strides[1]}};
  if (!(output.sizes == Dims{groups, m, n}) || groups > projection::kLargest ||
      !(output.is_contiguous() || swapped.is_contiguous()) ||
      (args.tokens == nullptr && args.left.sizes[0] != args.right.sizes[0])) {
    return kDoNotFit;
  }
  if (args.right.sizes[0] > kMostRows) return kTooManyRows;

  Plan plan;
  plan.dtype = output.dtype;
  plan.is_gradient = true;
  Problem& problem = plan.problem;
  problem.a = rows_of(args.left, args.tokens);
  problem.b = rows_of(args.right);
  problem.sizes = args.sizes;
  problem.groups = static_cast<int>(groups);
  problem.rows = static_cast<int>(args.right.sizes[0]);
  problem.m = static_cast<int>(m);
  problem.n = static_cast<int>(n);
  problem.output = output.data;
  problem.is_transposed = !output.is_contiguous();
  if (output.count() > 0) return choose(plan, facts, variant);
  plan.variant = variant.value_or(Variant::kTiled);
  return plan;
}

// Rows that TMA loads are multiplied about a tenth faster than gathered ones, and copying a row
// takes as long as 330 columns of its product.
bool should_gather_first(const Plan& plan) {
  return plan.kernel == Variant::kWgmma && plan.problem.n >= 4096;
}

}  // namespace warpsmith::experts
