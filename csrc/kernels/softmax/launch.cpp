#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {
namespace {

Status launch_columns(const Plan& plan, void* partials, Stream stream) {
  switch (plan.access) {
    case ColumnAccess::kPacked:
      return launch_columns_packed(plan, partials, stream);
    case ColumnAccess::kShort:
      return launch_short_columns(plan, stream);
    case ColumnAccess::kStaggered:
      return launch_columns_staggered(plan, partials, stream);
    case ColumnAccess::kInterleaved:
      return launch_interleaved(plan, partials, stream);
    default:
      return launch_columns_quarters(plan, partials, stream);
  }
}

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.problem.rows == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("softmax: the plan needs a workspace");
  }
  switch (plan.variant) {
    case Variant::kThreePass:
      // A gradient needs no maximum, so its plainest form already has two passes.
      return (input_count(plan.function) == 1 ? launch_three_pass : launch_online)(plan, stream);
    case Variant::kOnline:
      return launch_online(plan, stream);
#if WS_HOPPER_KERNELS
    case Variant::kCluster:
      return launch_cluster(plan, stream);
#endif
    case Variant::kColumns:
      return launch_columns(plan, workspace, stream);
    case Variant::kStaged:
      return launch_staged(plan, stream);
    default:
      return (input_count(plan.function) == 1 ? launch_rows_forward : launch_rows_backward)(
          plan, workspace, stream);
  }
}

}  // namespace warpsmith::softmax
