// Step 2: turn a 32 x 32 tile in shared memory, so that reads and writes both coalesce.
//
// The trouble has only moved. Shared memory has 32 banks, and with rows of 32 words a whole column
// lies in one of them: the warp that reads it is served one lane at a time, a 32-way conflict.
#include "kernels/runtime/launch.h"
#include "kernels/transpose/through_shared.cuh"

namespace warpsmith::transpose {

template <class T>
__global__ void shared(const __grid_constant__ Problem problem) {
  turn_in_shared_memory<kLadderTile, /*Pitch=*/kLadderTile>(Tile<T>(problem));
}

Status launch_shared(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.problem.tiles(), kThreads};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    return launch_kernel("transpose::shared", shared<typename decltype(tag)::Type>, shape, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::transpose
