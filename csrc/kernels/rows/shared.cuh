// A wider row held in shared memory.
//
// A block takes a row. Asynchronous copies put all of it in flight at once at no cost in registers.
// An SM needs several such blocks, so that some load while others compute and store: the kernel
// slows once a row takes more than half of an SM's shared memory.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "kernels/rows/shared_row.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

template <class Program>
__global__ void __launch_bounds__(kMaxThreads, kSharedBlocksAnSm<Program>)
    shared(const __grid_constant__ typename Program::Problem problem) {
  const WideRow<Program> row(problem, blockIdx.x, /*piece=*/0, threadIdx.x);
  ptx::await_previous_grid();
  through_shared_memory(row,
                        [](auto state) { return block_reduce<typename Program::Reducer>(state); });
}

template <class Program>
Status launch_shared(const Shape& shape, const typename Program::Problem& problem, Stream stream) {
  const LaunchShape grid{problem.rows, shape.threads, shape.shared_bytes};
  return launch_kernel("rows::shared", shared<Program>, grid.starting_early(), stream, problem);
}

}  // namespace warpsmith::rows
