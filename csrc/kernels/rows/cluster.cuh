// A cluster of blocks shares a row too wide for one. Only *_sm90a.cu files may include this.
//
// Each of 2 to 16 blocks holds a piece in its shared memory, as in shared.cuh, and they exchange
// their statistics directly between SMs. Pieces stay small, so an SM holds several blocks, and the
// row is still read once. Memory bandwidth bounds it.
#pragma once

#include "device/cluster.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/rows/shared_row.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

template <class Program>
__global__ void __launch_bounds__(kMaxThreads, kSharedBlocksAnSm<Program>)
    cluster(const __grid_constant__ typename Program::Problem problem) {
  const ClusterReduction<typename Program::Reducer> reduce;
  const WideRow<Program> row(problem, ptx::cluster_index(), ptx::cluster_rank(), threadIdx.x);
  ptx::await_previous_grid();
  through_shared_memory(row, reduce);
}

template <class Program>
Status launch_cluster(const Shape& shape, const typename Program::Problem& problem, Stream stream) {
  const int blocks = static_cast<int>(problem.pieces.value());
  const LaunchShape grid{problem.rows * blocks, shape.threads, shape.shared_bytes, blocks};
  return launch_kernel("rows::cluster", cluster<Program>, grid.starting_early(), stream, problem);
}

}  // namespace warpsmith::rows
