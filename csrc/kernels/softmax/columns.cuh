// For a dimension other than the last: a row's elements lie far apart, next to its neighbours'.
//
// A thread owns several columns, with one state for each, and lines of threads share the length.
// Where the block's tile fits in shared memory it waits there and is read once. Longer columns are
// read twice; if they are also few, they are cut into pieces, with launches to reduce the pieces,
// to merge their states and to map them.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/column_share.cuh"
#include "kernels/softmax/merge_column_pieces.cuh"

namespace warpsmith::softmax {

enum class Passes { kBoth, kReducePieces, kMapPieces };

// The workspace is [piece][column], where columns count N for each thread side by side.
template <class Program, class Access, bool Kept>
__global__ void __launch_bounds__(kColumnThreads)
    columns(const __grid_constant__ Problem problem, const __grid_constant__ ColumnLayout layout,
            Passes asked, void* workspace) {
  using Reducer = typename Program::Reducer;
  using State = typename Program::State;
  using Share = ColumnShare<Program, Access>;
  constexpr int N = Share::N;
  const ColumnBlock& block = layout.block;
  const Passes passes = Kept ? Passes::kBoth : asked;
  const auto [piece, tile] =
      layout.tiles.divide(passes == Passes::kMapPieces ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int64_t across = tile * block.columns() + block.column_of(threadIdx.x);
  const Access access(problem, layout, across);
  const bool live = access.row < problem.rows;
  const int line = block.line_of(threadIdx.x);
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.width - start) : 0;
  Share share(problem, access, start + line, block.down,
              (length - line + block.down - 1) / block.down);
  ptx::await_previous_grid();

  State* partials = static_cast<State*>(workspace) + across * N;
  const int64_t piece_stride = layout.tiles.value() * block.columns() * N;
  State states[N];
#pragma unroll
  for (State& state : states) state = Reducer::identity();
  if constexpr (Kept) {
    char* after_scratch = dynamic_shared<char>() + column_scratch_bytes(block, N);
    share.keep_in(reinterpret_cast<typename Share::Stored*>(after_scratch));
  }
  if (passes != Passes::kMapPieces) {
    share.template push<Kept>(states);
    column_reduce<Reducer>(states, block, dynamic_shared<State>());
  } else if (live) {
#pragma unroll
    for (int i = 0; i < N; ++i) states[i] = partials[i];
  }

  if (passes != Passes::kReducePieces) {
    share.template write<Kept>(states);
  } else if (line == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partials[piece * piece_stride + i] = states[i];
  }
}

template <template <class> class Access>
Status launch_columns(const char* name, const Plan& plan, void* partials, Stream stream) {
  const int64_t pieces = plan.problem.pieces.value();
  const LaunchShape shape{plan.columns.tiles.value() * pieces, plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    if constexpr (Access<Program>::kIsBuilt) {
      const auto kernel = plan.keep_columns ? columns<Program, Access<Program>, true>
                                            : columns<Program, Access<Program>, false>;
      const auto run = [&](Passes passes) {
        return launch_kernel(name, kernel, shape.starting_early(), stream, plan.problem,
                             plan.columns, passes, partials);
      };
      if (pieces == 1) return run(Passes::kBoth);
      WS_RETURN_IF_FAILED(run(Passes::kReducePieces));
      const int64_t slots =
          plan.columns.tiles.value() * plan.columns.block.columns() * Access<Program>::N;
      WS_RETURN_IF_FAILED(
          launch_merge_column_pieces<typename Program::Reducer>(slots, pieces, partials, stream));
      return run(Passes::kMapPieces);
    } else {
      return Status::failure(std::string(name) + ": not built for this dtype");
    }
  });
}

}  // namespace warpsmith::softmax
