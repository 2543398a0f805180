#include "kernels/reduction/launchers.h"

namespace warpsmith::reduction {
namespace {

Status launch_through_cells(Variant variant, const Pass& pass, void* cells, Stream stream) {
  const auto step = variant == Variant::kAtomic ? launch_atomic
                    : variant == Variant::kTree ? launch_tree
                                                : launch_shuffle;
  WS_RETURN_IF_FAILED(launch_clear_cells(pass, cells, stream));
  WS_RETURN_IF_FAILED(step(pass, cells, stream));
  return launch_read_cells(pass, cells, stream);
}

Status launch_pass(const Pass& pass, void* partials, Stream stream) {
  if (pass.kernel == Kernel::kStaged) return launch_staged(pass, stream);
  if (pass.kernel == Kernel::kShortRows) return launch_short_rows(pass, stream);
  if (pass.kernel == Kernel::kShortColumns) return launch_short_columns(pass, stream);
  const bool by_rows = pass.kernel == Kernel::kRows || pass.kernel == Kernel::kAlignedRuns ||
                       pass.kernel == Kernel::kStridedRows;
  WS_RETURN_IF_FAILED((by_rows ? launch_rows : launch_columns)(pass, partials, stream));
  return pass.problem.pieces.value() > 1 ? launch_merge_pieces(pass, partials, stream) : Status();
}

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.first.problem.rows == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("reduction: the plan needs a workspace");
  }
  if (plan.variant != Variant::kVectorized) {
    return launch_through_cells(plan.variant, plan.first, workspace, stream);
  }
  if (!plan.second) return launch_pass(plan.first, workspace, stream);

  Pass first = plan.first;
  Pass second = *plan.second;
  second.problem.input.data = first.problem.output = workspace;
  void* partials = static_cast<char*>(workspace) + plan.intermediate_bytes;
  WS_RETURN_IF_FAILED(launch_pass(first, partials, stream));
  return launch_pass(second, partials, stream);
}

}  // namespace warpsmith::reduction
