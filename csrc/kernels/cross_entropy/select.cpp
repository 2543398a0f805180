#include "kernels/cross_entropy/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::cross_entropy {
namespace {

constexpr int kStateBytes = 16;
// A thread of its own takes a row of fewer classes that can neither be staged nor read as vectors.
constexpr int kFewClasses = 24;
constexpr int kTotalRowsAThread = 8;

Selection<Plan> plan_columns(Plan plan, const Args& args, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  plan.variant = Variant::kColumns;
  if (args.function == Function::kGradient) {
    const int last = args.gradient.rank() - 1;
    const Walk walk = rows::walk_of_rows(args.gradient, last);
    if (!walk.fits_indexer()) return kTooManyAxes;
    problem.output_row_start = walk.indexer();
    problem.output_step = args.gradient.strides[last];
  }
  // As many lines as it takes to fill the GPU, while each has a full batch of classes.
  const int64_t lines = smaller(facts.resident_threads() / larger<int64_t>(problem.rows, 1),
                                problem.width / kClassesInFlight);
  const auto down =
      static_cast<int>(smaller<int64_t>(ceil_power_of_two(lines), kColumnThreads / 16));
  problem.block = ColumnBlock::of(kColumnThreads / down, down);
  if (ceil_div(problem.rows, problem.block.columns()) > kMaxBlocks) return rows::kTooManyRows;
  return plan;
}

bool suits_columns(const Problem& problem, const rows::Situation& situation) {
  const rows::Source& logits = problem.inputs[0];
  const bool adjacent_rows = logits.row_gap == 1 && problem.rows >= kWarpSize;
  return problem.width < (situation.aligned_rows || situation.dense ? 1 : kFewClasses) ||
         (logits.step != 1 && adjacent_rows);
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const bool is_fused = args.function == Function::kBoth;
  const bool has_output = args.function != Function::kLoss;
  if (args.inputs.size() != 1) return Refusal{"it takes one tensor of logits"};
  if (variant && (variant == Variant::kFused) != is_fused) {
    return Refusal{"'fused' is the one kernel that makes the loss and its gradient together"};
  }
  if (is_fused && args.labels.smoothing > 0) return Refusal{"it has no label smoothing"};

  Plan plan;
  plan.function = args.function;
  plan.dtype = args.inputs[0].dtype;
  Problem& problem = plan.problem;
  static_cast<RowArgs&>(problem) = args;
  const auto described =
      rows::describe(args.inputs, has_output ? &args.gradient : nullptr, facts, problem);
  if (!described) return Refusal{described.reason()};

  const bool fits_rows = (problem.width > 0 || problem.rows == 0) &&
                         (!has_output || rows::can_be_output(args.gradient));
  if (variant ? variant == Variant::kColumns
              : !is_fused && (!fits_rows || suits_columns(problem, described.plan()))) {
    return plan_columns(plan, args, facts);
  }
  if (!fits_rows) return Refusal{"there are no classes, or the gradient's are not adjacent"};

  rows::Situation situation = described.plan();
  situation.state_bytes = args.function == Function::kGradient ? 0 : kStateBytes;
  situation.holds_rows = is_fused;
  std::optional<rows::Kernel> kernel;
  if (variant == Variant::kRegisters) kernel = rows::Kernel::kRegisters;
  if (variant == Variant::kSplit) kernel = rows::Kernel::kSplit;
  if (variant == Variant::kStaged) kernel = rows::Kernel::kStaged;
  const auto shape = rows::shape_for(situation, problem, kernel);
  if (!shape) return Refusal{shape.reason()};
  static_cast<rows::Shape&>(plan) = shape.plan();
  plan.variant = is_fused                               ? Variant::kFused
                 : plan.kernel == rows::Kernel::kSplit  ? Variant::kSplit
                 : plan.kernel == rows::Kernel::kStaged ? Variant::kStaged
                                                        : Variant::kRegisters;
  return plan;
}

Selection<TotalPlan> select(const TotalArgs& args, const DeviceFacts& facts) {
  if (args.classes > rows::kWidest) return Refusal{"there are more than 2^30 classes"};
  TotalPlan plan{args};
  const int64_t blocks = ceil_div(args.rows, int64_t{kTotalThreads} * kTotalRowsAThread);
  if (blocks > 1 && (args.averages || args.losses != nullptr)) {
    plan.blocks =
        static_cast<int>(smaller<int64_t>(blocks, smaller(2 * facts.sm_count, kTotalThreads)));
    plan.workspace_bytes = 2 * sizeof(float) * plan.blocks;
  }
  return plan;
}

Selection<ScalePlan> select(const ScaleArgs& args, const DeviceFacts& /*facts*/) {
  for (const TensorView* view : {&args.input, &args.output}) {
    if (!view->is_contiguous() || !is_aligned(view->data, kVectorBytes) ||
        view->sizes != args.input.sizes) {
      return Refusal{"the tensors are not contiguous, aligned and of one shape"};
    }
  }
  if (args.input.dtype != DType::kFloat32 && args.input.dtype != args.output.dtype) {
    return Refusal{"the input is neither float32 nor of the output's dtype"};
  }
  return ScalePlan{args};
}

}  // namespace warpsmith::cross_entropy
