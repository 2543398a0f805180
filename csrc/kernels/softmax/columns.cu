// For a dimension other than the last: a row's elements lie far apart, next to its neighbours'.
//
// A thread owns several columns, with one state for each, and lines of threads share the length.
// Where the block's tile fits in shared memory it waits there and is read once. Longer columns are
// read twice; if they are also few, they are cut into pieces, with one launch to reduce the pieces
// and one to map them.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/column_share.cuh"

namespace warpsmith::softmax {

struct ColumnLaunch {
  ColumnBlock block;
  Quarters quarters;
  Divisor tiles;
  Passes passes;
  void* partials;  // [piece][row]
};

template <class Program, bool Packed, bool Kept>
__global__ void __launch_bounds__(kColumnThreads)
    columns(const __grid_constant__ Problem problem, const __grid_constant__ ColumnLaunch launch) {
  using Reducer = typename Program::Reducer;
  using State = typename Program::State;
  using Share = ColumnShare<Program, Packed>;
  constexpr int N = Share::N;
  const ColumnBlock& block = launch.block;
  const Passes passes = Kept ? Passes::kBoth : launch.passes;
  const auto [piece, tile] =
      launch.tiles.divide(passes == Passes::kMapPieces ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int64_t across = tile * block.columns() + block.column_of(threadIdx.x);
  const ColumnSet own = Packed ? ColumnSet{across * N, 1} : launch.quarters.of_thread(across);
  const bool live = own.first < problem.rows;
  const int line = block.line_of(threadIdx.x);
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.width - start) : 0;
  Share share(problem, own, start + line, block.down,
              (length - line + block.down - 1) / block.down);
  ptx::await_previous_grid();

  State* partials = static_cast<State*>(launch.partials) + own.first;
  State states[N];
#pragma unroll
  for (State& state : states) state = Reducer::identity();
  if constexpr (Kept) {
    char* after_scratch = dynamic_shared<char>() + column_scratch_bytes(block, N);
    share.keep_in(reinterpret_cast<typename Share::Stored*>(after_scratch));
  }
  if (passes != Passes::kMapPieces) {
    share.template push<Kept>(states);
  } else {
    for (int other = line; live && other < problem.pieces.value(); other += block.down) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        states[i] = Reducer::merge(states[i], partials[other * problem.rows + i * own.gap]);
      }
    }
  }
  column_reduce<Reducer>(states, block, dynamic_shared<State>());

  if (passes != Passes::kReducePieces) {
    share.template write<Kept>(states);
  } else if (live && line == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partials[piece * problem.rows + i * own.gap] = states[i];
  }
}

Status launch_columns(const Plan& plan, void* partials, Stream stream) {
  const Problem& problem = plan.problem;
  if (plan.access == ColumnAccess::kTiled) return launch_column_tiles(plan, partials, stream);
  const bool is_packed = plan.access == ColumnAccess::kPacked;
  const int64_t tiles = column_blocks(plan);
  const LaunchShape shape{tiles * problem.pieces.value(), plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const auto packed =
        plan.keep_columns ? columns<Program, true, true> : columns<Program, true, false>;
    const auto quartered =
        plan.keep_columns ? columns<Program, false, true> : columns<Program, false, false>;
    return launch_passes(problem, [&](Passes passes) {
      return launch_kernel(
          is_packed ? "softmax::columns" : "softmax::columns (quarters)",
          is_packed ? packed : quartered, shape.starting_early(), stream, problem,
          ColumnLaunch{plan.columns, plan.quarters, Divisor(tiles), passes, partials});
    });
  });
}

}  // namespace warpsmith::softmax
