#include "kernels/cross_entropy/launchers.h"

namespace warpsmith::cross_entropy {

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.problem.rows == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("cross_entropy: the plan needs a workspace");
  }
  if (plan.variant == Variant::kColumns) return launch_columns(plan, stream);
  if (plan.function == Function::kLoss) return launch_loss(plan, workspace, stream);
  if (plan.function == Function::kGradient) return launch_gradient(plan, stream);
#if WS_HOPPER_KERNELS
  if (plan.kernel == rows::Kernel::kCluster) return launch_cluster(plan, stream);
#endif
  return launch_fused(plan, workspace, stream);
}

}  // namespace warpsmith::cross_entropy
