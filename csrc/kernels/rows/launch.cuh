#pragma once

#include "kernels/rows/registers.cuh"
#include "kernels/rows/shared.cuh"
#include "kernels/rows/short_rows.cuh"
#include "kernels/rows/split.cuh"
#include "kernels/rows/staged.cuh"

namespace warpsmith::rows {

// Every kernel but the cluster's, which a family builds in a file of its own.
template <class Program>
Status launch(const Shape& shape, const typename Program::Problem& problem, void* workspace,
              Stream stream) {
  if (shape.kernel == Kernel::kSplit) return launch_split<Program>(problem, workspace, stream);
  if (shape.kernel == Kernel::kRegisters) {
    return shape.short_rows ? launch_short_rows<Program>(shape, problem, stream)
                            : launch_registers<Program>(shape, problem, stream);
  }
  if constexpr (Program::kReduces && Program::kMaps) {
    if (shape.kernel == Kernel::kShared) return launch_shared<Program>(shape, problem, stream);
  }
  if constexpr (Program::kSkipsPadding) {
    if (shape.kernel == Kernel::kStaged) return launch_staged<Program>(shape, problem, stream);
  }
  return Status::failure("rows: the library was built without the plan's kernel");
}

}  // namespace warpsmith::rows
