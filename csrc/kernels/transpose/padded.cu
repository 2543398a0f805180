// Step 3: pad each row of the tile by one word.
//
// Each row now starts one bank further on, so a column covers all 32 banks and no access conflicts.
// A 64 x 64 tile gives every thread 16 loads in flight. It takes any strides. An instruction
// for every element bounds it, and at odd sizes so do writes of part of a sector.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/through_shared.cuh"

namespace warpsmith::transpose {

template <class T>
__global__ void __launch_bounds__(kThreads) padded(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  ptx::await_previous_grid();
  turn_in_shared_memory<kPaddedTile, /*Pitch=*/kPaddedTile + 1>(tile);
}

Status launch_padded(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.problem.tiles(), kThreads};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    return launch_kernel("transpose::padded", padded<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::transpose
