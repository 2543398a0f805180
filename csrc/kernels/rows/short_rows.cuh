// The row held in registers, for aligned rows of a few vectors.
//
// A lane takes one vector of a row, so a warp moves several whole rows, and whole sectors, at once.
// With so little to a row, finding it would be most of the work: the rows are evenly spaced, and
// each team takes two.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/rows/held.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

inline constexpr int kRowsPerTeam = 2;

// Left to itself, ptxas holds a long program of two inputs to 64 registers, and spills.
template <class Program>
__global__ void __launch_bounds__(kMaxThreads,
                                  Program::kSkipsPadding&& Program::kInputs == 2 ? 1 : 0)
    short_rows(const __grid_constant__ typename Program::Problem problem, int team_bits) {
  using In = typename Program::In;
  using Out = typename Program::Out;
  using Reducer = typename Program::Reducer;
  constexpr int N = Program::kPackWidth;
  const int team = 1 << team_bits;
  const int spacing = blockDim.x >> team_bits;
  const int pack = threadIdx.x & (team - 1);
  const int64_t first = int64_t{blockIdx.x} * (spacing * kRowsPerTeam) + (threadIdx.x >> team_bits);
  const auto row = [&](int i) { return first + i * spacing; };
  const bool has_pack = pack * N < problem.width;
  const auto is_live = [&](int i) { return has_pack && row(i) < problem.rows; };
  const auto place = [&](int i) { return Places<N>{pack * N, 0, 0, is_live(i) ? 1 : 0}; };
  ptx::await_previous_grid();

  Held<Program, 1> held[kRowsPerTeam];
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
#pragma unroll
    for (int input = 0; input < Program::kInputs; ++input) {
      const Source& source = problem.inputs[input];
      const In* start = static_cast<const In*>(source.data) + row(i) * source.row_gap;
      held[i].packs[input][0] = held[i].padding();
      if (is_live(i)) held[i].packs[input][0] = load_pack<N>(start + pack * N);
    }
  }
  const Program programs[kRowsPerTeam] = {{problem, smaller(row(0), problem.rows - 1)},
                                          {problem, smaller(row(1), problem.rows - 1)}};
  typename Reducer::State states[kRowsPerTeam] = {Reducer::identity(), Reducer::identity()};
  if constexpr (Program::kReduces) {
#pragma unroll
    for (int i = 0; i < kRowsPerTeam; ++i)
      states[i] = programs[i].push(states[i], held[i], place(i));
    warp_reduce_each<Reducer>(states, team);
  }
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
    if constexpr (Program::kReduces) {
      if (pack == 0 && is_live(i)) programs[i].record(states[i]);
    }
    if constexpr (Program::kMaps) {
      Out* start = static_cast<Out*>(problem.output) + row(i) * problem.output_row_gap + pack * N;
      held[i].store(start, place(i), programs[i].map(states[i]));
    }
  }
}

template <class Program>
Status launch_short_rows(const Shape& shape, const typename Program::Problem& problem,
                         Stream stream) {
  const int rows_per_block = shape.threads / shape.team * kRowsPerTeam;
  const LaunchShape grid{ceil_div(problem.rows, rows_per_block), shape.threads};
  return launch_kernel("rows::short_rows", short_rows<Program>, grid.starting_early(), stream,
                       problem, log2_of(shape.team));
}

}  // namespace warpsmith::rows
