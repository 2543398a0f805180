// Step 1: one atomic an element.
//
// Every thread reads one element and adds it to its row's cell. Atomics on one address take turns
// in the L2 cache, so the whole GPU works at the pace of one adder. The order varies from run to
// run, and with it the rounding of a sum.
#include "kernels/reduction/cells.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

template <class T, class Reducer>
__global__ void atomic(const __grid_constant__ Problem problem, Cell* cells) {
  const BlockPiece piece(problem);
  const int64_t position = piece.start + threadIdx.x;
  if (position >= problem.length) return;
  const float x = element_at<T>(problem, piece.row, position);
  combine(Reducer{}, &cells[piece.row], Reducer::push(Reducer::identity(), x, position));
}

Status launch_atomic(const Pass& pass, void* cells, Stream stream) {
  return dispatch_ladder(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::atomic", atomic<decltype(element), decltype(reducer)>,
                         {ladder_blocks(pass.problem), kLadderThreads}, stream, pass.problem,
                         static_cast<Cell*>(cells));
  });
}

}  // namespace warpsmith::reduction
