// For a row of any width, on any GPU: two kernels, with a block for each piece of a row.
//
// The first writes every piece's statistics; the second merges a row's and maps its piece. The
// input is read twice, so the second kernel goes backwards and meets first what the L2 cache still
// holds.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/rows/packed_row.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

template <class Program>
inline constexpr int kInFlight = 4 / Program::kInputs;

template <class Program>
using StateOf = typename Program::Reducer::State;

template <class Program>
__global__ void __launch_bounds__(kSplitThreads)
    split_reduce(const __grid_constant__ typename Program::Problem problem,
                 StateOf<Program>* partials) {
  const auto [index, piece] = problem.pieces.divide(blockIdx.x);
  const PackedRow<Program, kPacksPerLine> row(problem, index, piece, threadIdx.x);
  ptx::await_previous_grid();
  const Program program = row.program();

  auto state = Program::Reducer::identity();
  for (int first = threadIdx.x; first < row.packs(); first += kInFlight<Program> * kSplitThreads) {
    const auto places = row.places(first, kSplitThreads);
    state = program.push(state, row.template load<kInFlight<Program>>(places), places);
  }
  state = block_reduce<typename Program::Reducer>(row.push_edge(program, state, row.load_edge()));
  if (threadIdx.x == 0) partials[blockIdx.x] = state;
}

// One of `threads` threads' share of a row's pieces.
template <class Reducer>
WS_DEVICE auto merge_pieces(const typename Reducer::State* partials, int64_t row, int pieces,
                            int thread, int threads) {
  auto state = Reducer::identity();
#pragma unroll 4
  for (int i = thread; i < pieces; i += threads) {
    state = Reducer::merge(state, partials[row * pieces + i]);
  }
  return state;
}

template <class Program>
__global__ void __launch_bounds__(kSplitThreads)
    split_map(const __grid_constant__ typename Program::Problem problem,
              StateOf<Program>* partials) {
  using Reducer = typename Program::Reducer;
  const auto [index, piece] = problem.pieces.divide(gridDim.x - 1 - blockIdx.x);
  const PackedRow<Program, kPacksPerLine> row(problem, index, piece, threadIdx.x);
  ptx::await_previous_grid();
  const Program program = row.program();

  auto state = Reducer::identity();
  if constexpr (Program::kReduces) {
    state = block_reduce<Reducer>(
        merge_pieces<Reducer>(partials, index, problem.pieces.value(), threadIdx.x, kSplitThreads));
    if (row.is_first()) program.record(state);
  }
  const auto map = program.map(state);
  for (int first = threadIdx.x; first < row.packs(); first += kInFlight<Program> * kSplitThreads) {
    const auto places = row.places(first, kSplitThreads);
    row.store(row.template load<kInFlight<Program>>(places), places, map);
  }
  row.store_edge(row.load_edge(), map);
}

// In place of split_map where there is nothing to map: a warp merges a row's pieces.
template <class Program>
__global__ void __launch_bounds__(kSplitThreads)
    split_record(const __grid_constant__ typename Program::Problem problem,
                 StateOf<Program>* partials) {
  using Reducer = typename Program::Reducer;
  const RowTeam warp{kWarpSize};
  const int64_t row = warp.in_grid();
  ptx::await_previous_grid();
  if (row >= problem.rows) return;
  const Program program(problem, row);
  const auto state = warp_reduce<Reducer>(
      merge_pieces<Reducer>(partials, row, problem.pieces.value(), warp.member(), kWarpSize));
  if (warp.member() == 0) program.record(state);
}

template <class Program>
Status launch_split(const typename Program::Problem& problem, void* workspace, Stream stream) {
  auto* partials = static_cast<StateOf<Program>*>(workspace);
  const auto run = [&](const char* name, auto kernel, int64_t blocks) {
    const LaunchShape grid{blocks, kSplitThreads};
    return launch_kernel(name, kernel, grid.starting_early(), stream, problem, partials);
  };
  const int64_t pieces = problem.rows * problem.pieces.value();
  if constexpr (Program::kReduces) {
    WS_RETURN_IF_FAILED(run("rows::split_reduce", split_reduce<Program>, pieces));
  }
  if constexpr (Program::kMaps) {
    return run("rows::split_map", split_map<Program>, pieces);
  } else {
    const int64_t blocks = ceil_div(problem.rows, kSplitThreads / kWarpSize);
    return run("rows::split_record", split_record<Program>, blocks);
  }
}

}  // namespace warpsmith::rows
