// Step 3: registers first, then warp shuffles.
//
// A thread reduces eight elements by itself, a warp merges its lanes register to register, and the
// warps meet behind one barrier (block_reduce). What remains is an index calculation and a narrow
// load for every element, and an atomic a block whose order is not repeatable.
#include "device/block.cuh"
#include "kernels/reduction/cells.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

template <class T, class Reducer>
__global__ void shuffle(const __grid_constant__ Problem problem, Cell* cells) {
  const BlockPiece piece(problem);
  const int64_t first = piece.start + threadIdx.x;
  float values[kShuffleElementsPerThread];
#pragma unroll
  for (int i = 0; i < kShuffleElementsPerThread; ++i) {
    const int64_t position = first + i * kLadderThreads;
    if (position < problem.length) values[i] = element_at<T>(problem, piece.row, position);
  }
  auto state = Reducer::identity();
#pragma unroll
  for (int i = 0; i < kShuffleElementsPerThread; ++i) {
    const int64_t position = first + i * kLadderThreads;
    if (position < problem.length) state = Reducer::push(state, values[i], position);
  }
  state = block_reduce<Reducer>(state);
  if (threadIdx.x == 0) combine(Reducer{}, &cells[piece.row], state);
}

Status launch_shuffle(const Pass& pass, void* cells, Stream stream) {
  return dispatch_ladder(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::shuffle", shuffle<decltype(element), decltype(reducer)>,
                         {ladder_blocks(pass.problem), kLadderThreads}, stream, pass.problem,
                         static_cast<Cell*>(cells));
  });
}

}  // namespace warpsmith::reduction
