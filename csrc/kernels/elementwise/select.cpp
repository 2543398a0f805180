#include "core/walk.h"
#include "kernels/elementwise/launchers.h"

namespace warpsmith::elementwise {
namespace {

const char* complaint_about(const Args& args) {
  if (args.inputs.size() != input_count(args.formula.function) ||
      args.outputs.size() < output_count(args.formula.function) ||
      args.outputs.size() > most_outputs(args.formula.function)) {
    return "the number of tensors is not the function's";
  }
  const TensorView& first = args.outputs[0];
  if (!is_floating(first.dtype)) return "the dtype is not float32, float16 or bfloat16";
  const auto differs = [&](const TensorView& view) {
    return view.dtype != first.dtype || view.sizes != first.sizes;
  };
  if (std::any_of(args.inputs.begin(), args.inputs.end(), differs) ||
      std::any_of(args.outputs.begin(), args.outputs.end(), differs)) {
    return "the tensors differ in dtype or shape";
  }
  return nullptr;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& /*facts*/,
                       std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  Plan plan;
  plan.variant = variant.value_or(Variant::kVectorized);
  plan.dtype = args.outputs[0].dtype;
  plan.problem.formula = args.formula;
  plan.problem.count = args.outputs[0].count();
  if (plan.problem.count == 0) return plan;

  const DimOrder order = memory_order(args.outputs[0]);
  for (int i = 0; i < args.outputs.size(); ++i) {
    const TensorView& output = args.outputs[i];
    if (!walk_of(output, order).is_dense() || !is_aligned(output.data, kVectorBytes)) {
      return Refusal{"the outputs are not dense in one order and 16-byte aligned"};
    }
    plan.problem.outputs[i] = output.data;
  }
  plan.fit = VectorFit::kDense;
  for (int i = 0; i < args.inputs.size(); ++i) {
    const TensorView& input = args.inputs[i];
    const Walk walk = walk_of(input, order);
    if (!walk.fits_indexer()) return kTooManyAxes;
    plan.problem.inputs[i] = strided_source(input, walk);
    plan.fit = smaller(plan.fit, plan.problem.inputs[i].fit);
  }
  return plan;
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  if (plan.problem.count == 0) return {};
  switch (plan.variant) {
    case Variant::kNaive:
      return launch_naive(plan, stream);
    case Variant::kGridStride:
      return launch_grid_stride(plan, stream);
    default:
      if (plan.fit == VectorFit::kDense) return launch_vectorized(plan, stream);
      if (plan.problem.count >= kShortPositions) return launch_vectorized_huge(plan, stream);
      return plan.fit != VectorFit::kNone && plan.problem.count % vector_width(plan.dtype) == 0
                 ? launch_vectorized_fitted(plan, stream)
                 : launch_vectorized_strided(plan, stream);
  }
}

}  // namespace warpsmith::elementwise
