// Step 1: straight from the input to the output.
//
// A warp reads 32 neighbours of a row in one request, and then writes them to 32 different rows of
// the output. Memory moves in 32-byte sectors, so every element written costs a whole sector.
#include "kernels/runtime/launch.h"
#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

template <class T>
__global__ void naive(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  const int column = threadIdx.x % kLadderTile;
  for (int row = threadIdx.x / kLadderTile; row < kLadderTile; row += kThreads / kLadderTile) {
    if (tile.contains(row, column)) tile.output(row, column) = tile.input(row, column);
  }
}

Status launch_naive(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.problem.tiles(), kThreads};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    return launch_kernel("transpose::naive", naive<typename decltype(tag)::Type>, shape, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::transpose
