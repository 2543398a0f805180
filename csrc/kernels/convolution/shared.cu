// Step 2: a tile of the input in shared memory. The weights still come from global memory, with a
// load for each product.
#include "kernels/convolution/halo_tile.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::convolution {

template <class T>
__global__ void __launch_bounds__(kThreads) shared(const __grid_constant__ Problem problem) {
  convolve_halo_tile(problem, static_cast<const T*>(problem.weight));
}

Status launch_shared(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("convolution::shared", shared<typename decltype(tag)::Type>,
                         {plan.blocks, kThreads, plan.shared_bytes}, stream, plan.problem);
  });
}

}  // namespace warpsmith::convolution
