// Step 1: one thread an element.
//
// A warp's 32 threads take 32 neighbouring elements, so their loads coalesce into one request.
// But each thread has only one 2- or 4-byte load in flight and then exits: the GPU spends its time
// starting blocks and waiting, and memory is mostly idle.
#include "device/grid.cuh"
#include "kernels/elementwise/functions.cuh"
#include "kernels/elementwise/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::elementwise {

template <class T, class F>
__global__ void naive(const __grid_constant__ Problem problem) {
  const int64_t position = thread_in_grid();
  if (position < problem.count) apply_at<T, F>(problem, position);
}

Status launch_naive(const Plan& plan, Stream stream) {
  const LaunchShape shape{ceil_div(plan.problem.count, kThreads), kThreads};
  return dispatch(plan, [&](auto element, auto function) {
    return launch_kernel("elementwise::naive", naive<decltype(element), decltype(function)>, shape,
                         stream, plan.problem);
  });
}

}  // namespace warpsmith::elementwise
