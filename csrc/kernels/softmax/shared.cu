// Step 3 for wider rows: the row held in shared memory.
//
// A block takes a row. Asynchronous copies put all of it in flight at once at no cost in registers.
// An SM needs several such blocks, so that some load while others compute and store: the kernel
// slows once a row takes more than half of an SM's shared memory.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/shared_row.cuh"

namespace warpsmith::softmax {

template <class Program>
__global__ void __launch_bounds__(kMaxThreads) shared(const __grid_constant__ Problem problem) {
  const WideRow<Program> row(problem, blockIdx.x, /*piece=*/0, threadIdx.x);
  ptx::await_previous_grid();
  through_shared_memory(row,
                        [](auto state) { return block_reduce<typename Program::Reducer>(state); });
}

Status launch_shared(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.problem.rows, plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    return launch_kernel("softmax::shared", shared<decltype(program)>, shape.starting_early(),
                         stream, plan.problem);
  });
}

}  // namespace warpsmith::softmax
