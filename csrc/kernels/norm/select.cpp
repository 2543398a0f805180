#include <algorithm>

#include "kernels/norm/launchers.h"

namespace warpsmith::norm {
namespace {

constexpr int kStateBytes = 12;
// More than softmax's: with no exponentials to hide, a norm needs less occupancy, and shared memory
// would take the L1 cache from its weights.
constexpr int kRegisterPacks = 2048;
// Of an SM, in the backward sweep. Twice as many measured 1% slower on an H100.
constexpr int kBytesInFlight = 64 * 1024;
constexpr int kColumnBlocksAnSm = 4;
constexpr int kFewestRowsAThread = 8;

constexpr Refusal kBadOutput{"an output is not contiguous and 16-byte aligned"};
constexpr Refusal kStrayBias{"RMS normalisation has no bias"};

bool is_in_vectors(const rows::Parameter& parameter, DType dtype) {
  return parameter.data != nullptr && is_aligned(parameter.data, kVectorBytes) &&
         (dtype == DType::kFloat32 || !parameter.is_float32);
}

float inverse_of(int64_t width) {
  return 1.0F / static_cast<float>(larger<int64_t>(width, 1));
}

Selection<rows::Shape> shape_of_rows(rows::Situation situation, rows::Problem& problem,
                                     std::optional<rows::Kernel> kernel) {
  situation.state_bytes = kStateBytes;
  situation.most_register_packs = kRegisterPacks;
  situation.stretches = situation.inputs == 1;
  return rows::shape_for(situation, problem, kernel);
}

size_t bytes_of_partials(const GradientProblem& problem) {
  return problem.partial(problem.parts, 0) * sizeof(float);
}

// Lanes of a narrow team move a whole line together, since the copies pass by the L1 cache.
int persistent_team(int64_t packs) {
  // Wide rows take smaller turns: 6 us less of 480 at 16384 x 8192, on an H100.
  const bool is_wide =
      packs > kPersistentThreads / 2 * 3 && packs <= int64_t{2} * kPersistentThreads;
  const int64_t team = larger(ceil_div(packs, is_wide ? 2 : kPersistentPacks),
                              smaller<int64_t>(packs, rows::kPacksPerLine));
  return static_cast<int>(team <= kWarpSize ? ceil_power_of_two(team) : round_up(team, kWarpSize));
}

Selection<GradientPlan> plan_persistent(GradientPlan plan, const GradientArgs& args,
                                        const DeviceFacts& facts) {
  GradientProblem& problem = plan.problem;
  if (!rows::has_vector_rows(args.inputs[0]) || !rows::has_vector_rows(args.inputs[1]) ||
      !is_aligned(args.addend, kVectorBytes)) {
    return Refusal{"the rows are not whole, aligned 16-byte vectors"};
  }
  const int64_t packs = problem.width / vector_width(plan.dtype);
  if (packs > int64_t{kPersistentThreads} * kPersistentPacks) {
    return Refusal{"a row's sums do not fit in a block's registers"};
  }
  plan.variant = GradientKernel::kPersistent;
  if (problem.rows == 0 || packs == 0) return plan;

  plan.team = persistent_team(packs);
  plan.packs_per_thread = static_cast<int>(ceil_div(packs, plan.team));
  const auto weight_bytes = static_cast<int>(problem.width * sizeof(float));
  const int room = facts.shared_bytes_per_block - rows::kSharedMargin - weight_bytes;
  const int team_bytes =
      (args.addend != nullptr ? 3 : 2) * plan.packs_per_thread * plan.team * kVectorBytes;
  const int teams_a_warp = larger(1, kWarpSize / plan.team);
  const int fitting = smaller(kPersistentThreads / plan.team, room / (2 * team_bytes));
  if (fitting < teams_a_warp) return Refusal{"two rows do not fit in shared memory"};

  // As few turns as the GPU allows, and then no more teams than those need.
  const int most_teams = fitting / teams_a_warp * teams_a_warp;
  const int64_t turns = ceil_div(problem.rows, int64_t{facts.sm_count} * most_teams);
  const auto teams =
      static_cast<int>(round_up(ceil_div(problem.rows, turns * facts.sm_count), teams_a_warp));
  problem.block = ColumnBlock::of(plan.team, teams);
  problem.parts = static_cast<int>(smaller<int64_t>(facts.sm_count, ceil_div(problem.rows, teams)));
  problem.stages = std::clamp(smaller(room, kBytesInFlight) / (teams * team_bytes), 2, kMostStages);
  plan.threads = problem.block.threads();
  plan.shared_bytes = weight_bytes + problem.stages * teams * team_bytes;
  plan.workspace_bytes = bytes_of_partials(problem);
  return plan;
}

void plan_column_sums(GradientProblem& problem, const DeviceFacts& facts) {
  // Equal strips, so that the last is not nearly empty.
  const int64_t strips = ceil_div(problem.width, int64_t{kColumnThreads} * kColumnsPerThread);
  const int64_t across = larger(ceil_div(problem.width, strips * kColumnsPerThread),
                                smaller<int64_t>(problem.width, 4));
  problem.block =
      ColumnBlock::of(static_cast<int>(across), static_cast<int>(kColumnThreads / across));
  const int64_t filling = larger<int64_t>(1, int64_t{facts.sm_count} * kColumnBlocksAnSm / strips);
  problem.parts = static_cast<int>(
      smaller(filling, ceil_div(problem.rows, int64_t{problem.block.down} * kFewestRowsAThread)));
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const bool is_empty = args.output.count() == 0;
  if (!is_empty && args.inputs.size() != (args.sum != nullptr ? 2 : 1)) {
    return Refusal{"it takes one input, or two and a place for their sum"};
  }
  if (!rows::is_dense(args.output) || !is_aligned(args.sum, kVectorBytes)) return kBadOutput;
  if (!args.centred && args.bias.data != nullptr) return kStrayBias;

  Plan plan;
  plan.dtype = args.output.dtype;
  plan.centred = args.centred;
  Problem& problem = plan.problem;
  const auto situation = rows::describe(args.inputs, &args.output, facts, problem);
  if (!situation) return Refusal{situation.reason()};
  problem.weight = args.weight;
  problem.bias = args.bias;
  problem.epsilon = args.epsilon;
  problem.inverse_width = inverse_of(problem.width);
  problem.vector_parameters = situation.plan().aligned_rows &&
                              is_in_vectors(args.weight, plan.dtype) &&
                              (!args.centred || is_in_vectors(args.bias, plan.dtype));
  problem.sum = args.sum;
  problem.statistics = args.statistics;

  const auto shape = shape_of_rows(situation.plan(), problem, variant);
  if (!shape) return Refusal{shape.reason()};
  static_cast<rows::Shape&>(plan) = shape.plan();
  plan.variant = plan.kernel;
  return plan;
}

Selection<GradientPlan> select(const GradientArgs& args, const DeviceFacts& facts,
                               std::optional<GradientKernel> variant) {
  if (args.inputs.size() != 2) return Refusal{"it takes the output's gradient and the input"};
  if (!rows::is_dense(args.output)) return kBadOutput;
  if (!args.centred && args.of_bias.data != nullptr) return kStrayBias;

  GradientPlan plan;
  plan.dtype = args.output.dtype;
  GradientProblem& problem = plan.problem;
  const auto situation = rows::describe(args.inputs, &args.output, facts, problem);
  if (!situation) return Refusal{situation.reason()};
  problem.statistics = args.statistics;
  problem.weight = args.weight;
  problem.addend = args.addend;
  problem.inverse_width = inverse_of(problem.width);
  problem.centred = args.centred;
  problem.of_parameters[0] = args.of_weight;
  problem.of_parameters[1] = args.of_bias;

  const bool sums_columns = args.of_weight.data != nullptr || args.of_bias.data != nullptr;
  if (variant ? variant == GradientKernel::kPersistent : sums_columns) {
    const auto fused = plan_persistent(plan, args, facts);
    if (fused || variant) return fused;
  }
  const auto kernel = variant ? std::optional(static_cast<rows::Kernel>(*variant)) : std::nullopt;
  const auto shape = shape_of_rows(situation.plan(), problem, kernel);
  if (!shape) return Refusal{shape.reason()};
  static_cast<rows::Shape&>(plan) = shape.plan();
  plan.variant = static_cast<GradientKernel>(plan.kernel);
  if (sums_columns && problem.width > 0) plan_column_sums(problem, facts);
  plan.workspace_bytes = larger(plan.workspace_bytes, bytes_of_partials(problem));
  return plan;
}

}  // namespace warpsmith::norm
