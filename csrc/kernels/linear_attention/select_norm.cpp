#include "kernels/linear_attention/gated_norm.h"

namespace warpsmith::linear_attention {
namespace {

const char* complaint_about(const NormArgs& args) {
  const TensorView& input = args.input;
  if (!is_floating(input.dtype) || !is_floating(args.weight.dtype))
    return "a dtype is not float32, float16 or bfloat16";
  for (const TensorView& view : {input, args.gate, args.of_output.value_or(input)}) {
    if (view.rank() != 2 || view.sizes != input.sizes || view.dtype != input.dtype ||
        (view.strides[1] != 1 && view.sizes[1] > 1 && view.count() > 0))
      return "the tensors are not matrices of one shape and dtype, with contiguous rows";
  }
  const bool fits = args.weight.count() == input.sizes[1] && args.weight.is_contiguous();
  return fits ? nullptr : "the weight is not a contiguous row";
}

bool splits_into_vectors(const NormArgs& args) {
  const int width = vector_width(args.input.dtype);
  bool fits = args.input.sizes[1] % width == 0;
  for (const TensorView& view : {args.input, args.gate, args.of_output.value_or(args.input)}) {
    fits = fits && is_aligned(view.data, kVectorBytes) &&
           (view.sizes[0] <= 1 || view.strides[0] % width == 0);
  }
  return fits;
}

// Enough teams for the GPU to hold that many elements at once.
int64_t teams_for(int64_t rows, int64_t width, int64_t elements) {
  return smaller(rows, ceil_div(elements, larger<int64_t>(width, 1)));
}

}  // namespace

int64_t weight_parts(int64_t rows, int64_t width, const DeviceFacts& facts) {
  return teams_for(rows, width, 4 * facts.resident_threads());
}

Selection<NormPlan> select(const NormArgs& args, const DeviceFacts& facts,
                           std::optional<Packs> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const bool has_vectors = splits_into_vectors(args);
  NormPlan plan;
  plan.variant = variant.value_or(has_vectors ? Packs::kVectorized : Packs::kScalar);
  if (plan.variant == Packs::kVectorized && !has_vectors)
    return Refusal{"the rows are not whole, aligned vectors of 16 bytes"};
  const int64_t rows = args.input.sizes[0];
  const int64_t width = args.input.sizes[1];
  const int64_t packs =
      plan.variant == Packs::kScalar ? width : width / vector_width(args.input.dtype);
  if (packs > kWidestTeam) return Refusal{"a row has more than 1,024 vectors, or single elements"};
  plan.is_gradient = args.of_output.has_value();

  const auto rows_of = [](const TensorView& view) -> Heads {
    return {view.data, view.dtype, 0, view.strides[0]};
  };
  NormProblem& problem = plan.problem;
  problem.rows = rows;
  problem.width = static_cast<int>(width);
  problem.team =
      static_cast<int>(packs > kWarpSize ? round_up(packs, kWarpSize) : ceil_power_of_two(packs));
  problem.teams = plan.is_gradient ? weight_parts(rows, width, facts)
                                   : teams_for(rows, width, 16 * facts.resident_threads());
  problem.epsilon = args.epsilon;
  problem.has_silu = args.has_silu;
  problem.input = rows_of(args.input);
  problem.gate = rows_of(args.gate);
  problem.weight = {args.weight.data, args.weight.dtype};
  problem.of_output = rows_of(args.of_output.value_or(args.input));
  problem.output = args.output;
  problem.of_gate = args.of_gate;
  problem.of_weight = args.of_weight;
  plan.threads = problem.team > kWarpSize ? problem.team : kNormThreads;
  plan.blocks = width == 0 ? 0 : ceil_div(problem.teams, plan.threads / problem.team);
  return plan;
}

}  // namespace warpsmith::linear_attention
