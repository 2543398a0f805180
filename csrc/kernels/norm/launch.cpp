#include "kernels/norm/launchers.h"

namespace warpsmith::norm {
namespace {

Status launch_input_gradient(const GradientPlan& plan, void* workspace, Stream stream) {
#if WS_HOPPER_KERNELS
  if (plan.variant == GradientKernel::kCluster) return launch_cluster(plan, stream);
#endif
  return launch_rows(plan, workspace, stream);
}

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.problem.rows == 0 || plan.problem.width == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("norm: the plan needs a workspace");
  }
#if WS_HOPPER_KERNELS
  if (plan.variant == Variant::kCluster) return launch_cluster(plan, stream);
#endif
  return (plan.centred ? launch_layer : launch_rms)(plan, workspace, stream);
}

Status launch(const GradientPlan& plan, void* workspace, Stream stream) {
  const GradientProblem& problem = plan.problem;
  if (problem.width == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("norm: the plan needs a workspace");
  }
  auto* partials = static_cast<float*>(workspace);
  const bool is_fused = plan.variant == GradientKernel::kPersistent;
  // The columns go first: the input's gradient may overwrite what they read, and their workspace.
  if (problem.parts > 0) {
    WS_RETURN_IF_FAILED(
        (is_fused ? launch_persistent : launch_column_sums)(plan, partials, stream));
  }
  if (problem.of_parameters[0].data != nullptr || problem.of_parameters[1].data != nullptr) {
    WS_RETURN_IF_FAILED(launch_merge_parts(plan, partials, stream));
  }
  return is_fused || problem.rows == 0 ? Status() : launch_input_gradient(plan, workspace, stream);
}

}  // namespace warpsmith::norm
