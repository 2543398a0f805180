// Step 4: a cluster of blocks shares a row too wide for one.
//
// Each of 2 to 16 blocks holds a piece in its shared memory, as in shared.cu, and they exchange
// their statistics directly between SMs. Pieces stay small, so an SM holds several blocks, and the
// row is still read once. Memory bandwidth bounds it.
#include "device/cluster.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/shared_row.cuh"

namespace warpsmith::softmax {

template <class Program>
__global__ void __launch_bounds__(kMaxThreads) cluster(const __grid_constant__ Problem problem) {
  const ClusterReduction<typename Program::Reducer> reduce;
  const WideRow<Program> row(problem, ptx::cluster_index(), ptx::cluster_rank(), threadIdx.x);
  ptx::await_previous_grid();
  through_shared_memory(row, reduce);
}

Status launch_cluster(const Plan& plan, Stream stream) {
  const int blocks = static_cast<int>(plan.problem.pieces.value());
  const LaunchShape shape{plan.problem.rows * blocks, plan.threads, plan.shared_bytes, blocks};
  return dispatch(plan, [&](auto program) {
    return launch_kernel("softmax::cluster", cluster<decltype(program)>, shape.starting_early(),
                         stream, plan.problem);
  });
}

}  // namespace warpsmith::softmax
