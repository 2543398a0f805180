// The second kernel of step 4: merges the pieces of each row in a fixed order.
//
// The partial results are a [piece][row] matrix in the L2 cache, so this is a small reduction down
// columns. Its time is latency, most of which the early start hides.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

constexpr int kPiecesInFlight = 8;

template <class Reducer>
__global__ void __launch_bounds__(kMaxThreads)
    merge_pieces(const __grid_constant__ Problem problem, ColumnBlock block, void* workspace) {
  using State = typename Reducer::State;
  __shared__ State scratch[kMaxThreads];
  const State* partials = static_cast<const State*>(workspace);
  const int64_t row = int64_t{blockIdx.x} * block.columns() + block.column_of(threadIdx.x);
  const int line = block.line_of(threadIdx.x);
  const int pieces = row < problem.rows ? problem.pieces.value() : 0;
  ptx::await_previous_grid();

  State state[1] = {Reducer::identity()};
  for (int first = line; first < pieces; first += kPiecesInFlight * block.down) {
    State loaded[kPiecesInFlight];
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const int piece = first + i * block.down;
      loaded[i] = piece < pieces ? partials[piece * problem.rows + row] : Reducer::identity();
    }
#pragma unroll
    for (const State& partial : loaded) state[0] = Reducer::merge(state[0], partial);
  }
  if (block.columns() == 1 && block.down % kWarpSize == 0) {
    state[0] = block_reduce<Reducer>(state[0]);  // one barrier in place of ten
  } else {
    column_reduce<Reducer>(state, block, scratch);
  }
  if (row < problem.rows && line == 0) write_result(problem, row, state[0]);
}

Status launch_merge_pieces(const Pass& pass, void* partials, Stream stream) {
  const Problem& problem = pass.problem;
  ColumnBlock block = column_block(kMaxThreads, problem.rows, problem.pieces.value(),
                                   /*min_across=*/8, kPiecesInFlight);
  if (problem.rows <= block.across) block.groups = 1;
  const LaunchShape shape{ceil_div(problem.rows, block.columns()), block.threads()};
  return dispatch_reducer(pass.function, [&](auto reducer) {
    return launch_kernel("reduction::merge_pieces", merge_pieces<decltype(reducer)>,
                         shape.starting_early(), stream, problem, block, partials);
  });
}

}  // namespace warpsmith::reduction
