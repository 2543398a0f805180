#include "kernels/attention/planning.h"

namespace warpsmith::attention {
namespace {

const char* refusal_of(Variant variant, const GradientArgs& args, const GradientProblem& problem,
                       const DeviceFacts& facts) {
  if (variant == Variant::kNaive || variant >= Variant::kDecoding) return "it has no backward pass";
  if (variant == Variant::kTiled) return nullptr;
  if (variant == Variant::kWgmma && args.repeatable && padded_width(problem) <= kWidestKeyGradients)
    return "it is not repeatable for head sizes up to 128";
  return tensor_core_refusal(
      variant, problem, {problem.of_output, problem.of_query, problem.of_key, problem.of_value},
      facts);
}

Selection<GradientPlan> plan_for(Variant variant, const GradientArgs& args,
                                 const GradientProblem& described, const DeviceFacts& facts) {
  if (const char* reason = refusal_of(variant, args, described, facts)) return Refusal{reason};
  GradientPlan plan{variant, described, padded_width(described)};
  GradientProblem& problem = plan.problem;
  const Tiles tiles = backward_tiles(variant != Variant::kTiled, plan.width);
  if (tiles.backward_bytes() > facts.shared_bytes_per_block) return kNoRoom;

  const AtomicTiles atomic{plan.width};
  problem.query_sums_by_element = variant == Variant::kMma && !args.repeatable &&
                                  problem.is_plain() && facts.code_capability >= 80 &&
                                  atomic.shared_bytes() <= facts.shared_bytes_per_block;
  const bool is_wide_wgmma = variant == Variant::kWgmma && plan.width > kWidestKeyGradients;
  const bool is_atomic =
      (variant == Variant::kWgmma && !is_wide_wgmma) || problem.query_sums_by_element;
  int queries = is_wide_wgmma ? kWideQueries : tiles.rows;
  int keys = is_wide_wgmma ? kWideKeys : tiles.rows;
  if (is_atomic) {
    queries = queries_in_sums(plan.width);
    keys = variant == Variant::kWgmma ? kWgmmaKeys : atomic.keys();
  }
  WorkspaceLayout layout;
  const auto by_queries = schedule_of(args.forward, problem, queries, false, layout);
  const auto by_keys = schedule_of(args.forward, problem, keys, true, layout);
  if (!by_queries || !by_keys) return kTooManyJobs;
  problem.by_queries = by_queries.plan();
  problem.by_keys = by_keys.plan();
  const int64_t query_tiles = problem.by_queries.jobs;
  layout.reserve(problem.terms, query_tiles * kTerms * problem.by_queries.rows);
  if (is_atomic) {
    problem.query_sums_a_tile = kQuerySumsATile;
    layout.reserve(problem.query_sums, query_tiles * kQuerySumsATile);
  }
  reserve_cells(problem, /*by_queries=*/!is_atomic, /*by_keys=*/true, layout);
  plan.workspace_bytes = layout.bytes();
  return plan;
}

bool is_like(const TensorView& gradient, const TensorView& tensor) {
  return gradient.dtype == tensor.dtype && gradient.sizes == tensor.sizes &&
         (gradient.strides[3] == 1 || gradient.sizes[3] <= 1 || gradient.count() == 0);
}

}  // namespace

Selection<GradientPlan> select(const GradientArgs& args, const DeviceFacts& facts,
                               std::optional<Variant> variant) {
  const Args& forward = args.forward;
  const auto described = describe(forward);
  if (!described) return Refusal{described.reason()};
  if (forward.pages) return Refusal{"pages have no backward pass"};
  if (!is_like(args.of_output, forward.output) || !is_like(args.of_query, forward.query) ||
      !is_like(args.of_key, forward.key) || !is_like(args.of_value, forward.value)) {
    return Refusal{"a gradient differs from its tensor in shape or dtype, or D is not contiguous"};
  }
  GradientProblem problem{described.plan(), heads_of(args.of_output), heads_of(args.of_query),
                          heads_of(args.of_key), heads_of(args.of_value)};
  problem.of_sinks = forward.sinks ? args.of_sinks : nullptr;
  if (const auto& of_mask = args.of_mask; of_mask && of_mask->count() > 0) {
    if (!problem.mask.is_additive() || of_mask->dtype != DType::kFloat32 ||
        !(of_mask->sizes == forward.mask->sizes)) {
      return Refusal{"the mask is not additive, or its gradient is not float32 of its sizes"};
    }
    if (args.repeatable || problem.cap > 0)
      return Refusal{"a mask's gradient is not repeatable, and does not go with a soft cap"};
    problem.of_mask = heads_of(*of_mask);
    problem.of_mask_key = of_mask->strides[3];
  }
  if (variant) return plan_for(*variant, args, problem, facts);
  for (const Variant faster : {Variant::kWgmma, Variant::kMma}) {
    if (auto plan = plan_for(faster, args, problem, facts)) return plan;
  }
  return plan_for(Variant::kTiled, args, problem, facts);
}

}  // namespace warpsmith::attention
