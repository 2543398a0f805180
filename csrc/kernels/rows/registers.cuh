// The row held in registers, so that memory is read once and written once.
//
// A team of 1 to 512 threads takes a row. Each loads up to four vectors at once, keeps them through
// the team's one reduction, and writes its outputs from them. Teams within a warp need no barrier.
// Memory bandwidth bounds it.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/rows/even_row.cuh"
#include "kernels/rows/packed_row.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

inline constexpr int kFewRowBlocks = 256;

template <class Program, int Packs, class Row = PackedRow<Program>>
__global__ void __launch_bounds__(kMaxThreads)
    registers(const __grid_constant__ typename Program::Problem problem, RowTeam team) {
  using Reducer = typename Program::Reducer;
  const Row row(problem, team.in_grid(), /*piece=*/0, team.member());
  const auto places = row.places(team.member(), team.size);
  // So few rows are a pause between two products, in which the second can load its first weights.
  if (gridDim.x <= kFewRowBlocks) ptx::admit_next_grid();
  ptx::await_previous_grid();
  const auto held = row.template load<Packs>(places);
  const auto edge = row.load_edge();
  const Program program = row.program();

  auto state = Reducer::identity();
  if constexpr (Program::kReduces) {
    state = row.push_edge(program, program.push(state, held, places), edge);
    state = team.reduce<Reducer>(state);
    if (row.is_first()) program.record(state);
  }
  if constexpr (Program::kMaps) {
    const auto map = program.map(state);
    row.store(held, places, map);
    row.store_edge(edge, map);
  }
}

template <class Program>
auto registers_for(const Shape& shape) {
  const int packs = shape.packs_per_thread;
  if constexpr (Program::kSkipsPadding) {
    constexpr int kUsual = kPacksPerThread / Program::kInputs;
    if constexpr (Program::kStretches) {
      if (packs == kStretchedPacks) return registers<Program, kStretchedPacks, EvenRow<Program>>;
    }
    if (packs > kUsual) return registers<Program, kPacksPerThread>;
    return shape.even_rows ? registers<Program, kUsual, EvenRow<Program>>
                           : registers<Program, kUsual>;
  } else {
    return packs == 1   ? registers<Program, 1>
           : packs == 2 ? registers<Program, 2>
           : packs == 3 ? registers<Program, 3>
                        : registers<Program, 4>;
  }
}

template <class Program>
Status launch_registers(const Shape& shape, const typename Program::Problem& problem,
                        Stream stream) {
  const LaunchShape grid{ceil_div(problem.rows, shape.threads / shape.team), shape.threads};
  return launch_kernel("rows::registers", registers_for<Program>(shape), grid.starting_early(),
                       stream, problem, RowTeam{shape.team});
}

}  // namespace warpsmith::rows
