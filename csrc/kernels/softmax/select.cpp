#include "kernels/runtime/launch.h"
#include "kernels/softmax/situation.h"

namespace warpsmith::softmax {
namespace {

// On an H100, half of this measured up to 5% slower, and twice this 16 to 50%.
constexpr int kStagedBytes = 12 * 1024;
constexpr int kStagedWidth = 160;

// The variants that kernels/rows brings, in the order of its Kernel.
constexpr Variant kRowVariants[] = {Variant::kRegisters, Variant::kShared, Variant::kCluster,
                                    Variant::kSplit};

const char* complaint_about(const Args& args) {
  if (args.inputs.size() != input_count(args.function)) {
    return "the number of tensors is not the function's";
  }
  const TensorView& output = args.output;
  if (args.dim < 0 || args.dim >= output.rank()) return "the dimension is out of range";
  if (!output.is_contiguous()) return "the output is not contiguous";
  const DType input = args.inputs[0].dtype;
  for (const TensorView& view : args.inputs) {
    if (view.sizes != output.sizes || view.dtype != input) {
      return "the tensors differ in dtype or shape";
    }
  }
  if (!is_floating(input) || !is_floating(output.dtype)) {
    return "the dtype is not float32, float16 or bfloat16";
  }
  const DType wide_side = args.inputs.size() == 1 ? output.dtype : input;
  if (input != output.dtype && wide_side != DType::kFloat32) {
    return "softmax can widen to float32, and convert in no other way";
  }
  return nullptr;
}

Selection<Plan> plan_ladder_step(const Situation& situation, Variant variant) {
  Plan plan = situation.plan;
  if (plan.problem.rows > kMaxBlocks) return rows::kTooManyRows;
  plan.variant = variant;
  plan.threads = kLadderThreads;
  return plan;
}

Selection<Plan> plan_rows(const Situation& situation, std::optional<rows::Kernel> kernel) {
  if (!situation.along_last_dim())
    return Refusal{"this kernel works along the last dimension only"};
  Plan plan = situation.plan;
  const rows::Situation of_rows{
      situation.facts, input_count(plan.function), size_of(plan.input_dtype), pack_width(plan),
      kStateBytes,     situation.aligned_rows,     situation.even_vectors};
  const auto shape = rows::shape_for(of_rows, plan.problem, kernel);
  if (!shape) return Refusal{shape.reason()};
  static_cast<rows::Shape&>(plan) = shape.plan();
  plan.variant = kRowVariants[static_cast<int>(plan.kernel)];
  return plan;
}

Selection<Plan> plan_staged(const Situation& situation) {
  if (!situation.contiguous_inputs) return Refusal{"staging needs contiguous inputs"};
  Plan plan = situation.plan;
  const Problem& problem = plan.problem;
  const int64_t inner = problem.inner.value();
  const int target = kStagedBytes / size_of(plan.input_dtype);
  if (problem.width * inner > target) return Refusal{"the rows are too long to stage"};
  const StagedConfig config =
      staged_config(problem.rows / inner, static_cast<int>(problem.width), static_cast<int>(inner),
                    rows::kTeamBlockThreads, target);
  plan.variant = Variant::kStaged;
  plan.threads = rows::kTeamBlockThreads;
  plan.team = config.lanes;
  plan.slabs = config.slabs;
  plan.shared_bytes =
      input_count(plan.function) * plan.slabs.staging_bytes(size_of(plan.input_dtype)) +
      plan.slabs.staging_bytes(size_of(plan.output_dtype));
  if (plan.shared_bytes > situation.facts.shared_bytes_per_block)
    return Refusal{"the rows are too long to stage"};
  return plan;
}

Selection<Plan> plan_variant(const Situation& situation, Variant variant) {
  switch (variant) {
    case Variant::kRegisters:
      return plan_rows(situation, rows::Kernel::kRegisters);
    case Variant::kShared:
      return plan_rows(situation, rows::Kernel::kShared);
    case Variant::kCluster:
      return plan_rows(situation, rows::Kernel::kCluster);
    case Variant::kSplit:
      return plan_rows(situation, rows::Kernel::kSplit);
    case Variant::kStaged:
      return plan_staged(situation);
    case Variant::kColumns:
      return plan_columns(situation);
    default:
      return plan_ladder_step(situation, variant);
  }
}

Selection<Plan> plan_fastest(const Situation& situation) {
  const Problem& problem = situation.plan.problem;
  const bool aligned =
      situation.along_last_dim() ? situation.aligned_rows : situation.aligned_columns;
  if (!aligned && (!situation.along_last_dim() || problem.width <= kStagedWidth)) {
    if (auto staged = plan_staged(situation)) return staged;
  }
  if (!situation.along_last_dim() || (!aligned && problem.width < 16))
    return plan_columns(situation);
  return plan_rows(situation, std::nullopt);
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const TensorView& output = args.output;
  Situation situation{{}, facts};
  Plan& plan = situation.plan;
  plan.variant = variant.value_or(Variant::kRegisters);
  plan.function = args.function;
  plan.input_dtype = args.inputs[0].dtype;
  plan.output_dtype = output.dtype;
  if (output.count() == 0) return plan;

  Problem& problem = plan.problem;
  int64_t inner = 1;
  for (int dim = args.dim + 1; dim < output.rank(); ++dim) inner *= output.sizes[dim];
  problem.output = output.data;
  problem.width = output.sizes[args.dim];
  problem.rows = output.count() / problem.width;
  problem.inner = Divisor(inner);

  const int width = pack_width(plan);
  const bool aligned_output = is_aligned(output.data, width * size_of(output.dtype));
  situation.aligned_starts = aligned_output;
  situation.aligned_rows = aligned_output && problem.width % width == 0;
  situation.even_vectors = situation.aligned_rows;
  situation.aligned_columns = aligned_output && inner % width == 0;
  const Axis output_rows = rows::walk_of_rows(output, args.dim).axis(0);
  problem.output_row_gap = output_rows.stride;
  situation.even_rows = output_rows.size;
  situation.adjacent_columns = output_rows.stride == 1;
  for (int i = 0; i < args.inputs.size(); ++i) {
    const TensorView& input = args.inputs[i];
    const Walk walk = rows::walk_of_rows(input, args.dim);
    if (!walk.fits_indexer()) return kTooManyAxes;
    const int64_t step = input.strides[args.dim];
    problem.inputs[i] = rows::source_of(input, walk, args.dim);
    const bool aligned = is_aligned(input.data, width * size_of(input.dtype));
    situation.aligned_starts = situation.aligned_starts && aligned;
    situation.even_rows = smaller(situation.even_rows, walk.axis(0).size);
    situation.adjacent_columns = situation.adjacent_columns && walk.axis(0).stride == 1;
    situation.even_vectors = situation.even_vectors && step == 1 && walk.rank() <= 1 &&
                             walk.strides_are_multiples_of(width) && aligned;
    situation.in_place = situation.in_place || input.data == output.data;
    situation.contiguous_inputs = situation.contiguous_inputs && input.is_contiguous();
    situation.aligned_columns =
        situation.aligned_columns && walk.splits_into_packs(width) && step % width == 0 && aligned;
  }
  return variant ? plan_variant(situation, *variant) : plan_fastest(situation);
}

}  // namespace warpsmith::softmax
