// For short rows that vectors do not divide.
//
// The block copies many whole rows to shared memory as vectors, without regard to where each
// begins. A thread works through a row there, alone, and the results leave as vectors too. The
// instructions for each element bound it.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/stage.cuh"
#include "kernels/rows/held.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {

// Calls visit(held, places) along a row in shared memory: packs of N elements, then single ones.
template <class Program, int N, class Visit>
WS_DEVICE void walk_staged(const typename Program::In* row, int input_gap, int first, int width,
                           Visit visit) {
#pragma unroll 1
  for (; first + N <= width; first += N) {
    Held<Program, 1, N> held;
#pragma unroll
    for (int i = 0; i < Program::kInputs; ++i)
      held.packs[i][0] = gather_pack<N>(row + i * input_gap + first, 1);
    visit(held, Places<N>{first, 0, 0, 1});
  }
  if constexpr (N > 1) walk_staged<Program, 1>(row, input_gap, first, width, visit);
}

template <class Program>
__global__ void __launch_bounds__(kTeamBlockThreads)
    staged(const __grid_constant__ typename Program::Problem problem, int rows_per_block) {
  using T = typename Program::In;
  constexpr int N = Program::kPackWidth / 2;
  const int width = problem.width;
  const int input_gap = rows_per_block * width;
  const int64_t first_row = int64_t{blockIdx.x} * rows_per_block;
  const int rows = smaller<int64_t>(rows_per_block, problem.rows - first_row);
  T* const buffer = dynamic_shared<T>();
  ptx::await_previous_grid();
#pragma unroll
  for (int i = 0; i < Program::kInputs; ++i) {
    const T* input = static_cast<const T*>(problem.inputs[i].data) + first_row * width;
    stage_in(buffer + i * input_gap, input, rows * width);
  }
  finish_staging();

  for (int index = threadIdx.x; index < rows; index += kTeamBlockThreads) {
    const Program program(problem, first_row + index);
    T* const row = buffer + index * width;
    auto state = Program::Reducer::identity();
    if constexpr (Program::kReduces) {
      walk_staged<Program, N>(row, input_gap, 0, width, [&](const auto& held, const auto& places) {
        state = program.push(state, held, places);
      });
      program.record(state);
    }
    if constexpr (Program::kMaps) {
      const auto map = program.map(state);
      walk_staged<Program, N>(row, input_gap, 0, width, [&](const auto& held, const auto& places) {
        held.each(places, [&](auto& x, int position) {
          map(x, position);
          scatter(row + position, x[0]);
        });
      });
    }
  }
  if constexpr (Program::kMaps) {
    __syncthreads();
    stage_out(static_cast<T*>(problem.output) + first_row * width, buffer, rows * width);
  }
}

template <class Program>
Status launch_staged(const Shape& shape, const typename Program::Problem& problem, Stream stream) {
  const LaunchShape grid{ceil_div(problem.rows, shape.rows_per_block), shape.threads,
                         shape.shared_bytes};
  return launch_kernel("rows::staged", staged<Program>, grid.starting_early(), stream, problem,
                       shape.rows_per_block);
}

}  // namespace warpsmith::rows
