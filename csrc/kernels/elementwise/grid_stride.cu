// Step 2: a grid that just fills the GPU, and a loop.
//
// The occupancy API gives the block size and block count that keep the most warps resident. Each
// thread then strides by the whole grid, which keeps a warp's accesses adjacent. Blocks start once,
// but a thread still waits for each small load before it issues the next: latency is the limit.
#include "device/grid.cuh"
#include "kernels/elementwise/functions.cuh"
#include "kernels/elementwise/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::elementwise {

template <class T, class F>
__global__ void grid_stride(const __grid_constant__ Problem problem) {
  for (int64_t position = thread_in_grid(); position < problem.count;
       position += threads_in_grid()) {
    apply_at<T, F>(problem, position);
  }
}

Status launch_grid_stride(const Plan& plan, Stream stream) {
  return dispatch(plan, [&](auto element, auto function) {
    constexpr const char* kName = "elementwise::grid_stride";
    const auto kernel = grid_stride<decltype(element), decltype(function)>;
    LaunchShape shape;
    WS_RETURN_IF_FAILED(shape_for_occupancy(kName, reinterpret_cast<const void*>(kernel), shape));
    shape.blocks = smaller(shape.blocks, ceil_div(plan.problem.count, shape.threads));
    return launch_kernel(kName, kernel, shape, stream, plan.problem);
  });
}

}  // namespace warpsmith::elementwise
