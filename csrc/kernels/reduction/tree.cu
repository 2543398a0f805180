// Step 2: a tree in shared memory, and one atomic a block.
//
// Every thread puts one element in shared memory, and the block halves them eight times. Active
// threads stay adjacent, so whole warps drop out and no two lanes share a bank. The eight barriers
// for each small load are now the limit.
#include "kernels/reduction/cells.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

template <class T, class Reducer>
__global__ void tree(const __grid_constant__ Problem problem, Cell* cells) {
  __shared__ typename Reducer::State states[kLadderThreads];
  const BlockPiece piece(problem);
  const int64_t position = piece.start + threadIdx.x;
  auto state = Reducer::identity();
  if (position < problem.length) {
    state = Reducer::push(state, element_at<T>(problem, piece.row, position), position);
  }
  states[threadIdx.x] = state;
  for (int half = kLadderThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      states[threadIdx.x] = Reducer::merge(states[threadIdx.x], states[threadIdx.x + half]);
    }
  }
  if (threadIdx.x == 0) combine(Reducer{}, &cells[piece.row], states[0]);
}

Status launch_tree(const Pass& pass, void* cells, Stream stream) {
  return dispatch_ladder(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::tree", tree<decltype(element), decltype(reducer)>,
                         {ladder_blocks(pass.problem), kLadderThreads}, stream, pass.problem,
                         static_cast<Cell*>(cells));
  });
}

}  // namespace warpsmith::reduction
