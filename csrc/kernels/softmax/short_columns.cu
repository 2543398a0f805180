// The columns kernel where they are short and vectors do not fit: the classes of each pixel in an
// image of odd size.
//
// A thread holds whole columns in registers, several if they are very short, and needs no other
// thread. With 16-bit elements, the instructions for each one are the limit.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/own_row.cuh"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

template <class Program, int Columns>
__global__ void __launch_bounds__(kShortColumnThreads)
    short_columns(const __grid_constant__ Problem problem, ColumnTiles tiles) {
  const auto [run_start, place] = tiles[blockIdx.x];
  const int left = smaller<int64_t>(tiles.run - place, tiles.width) - threadIdx.x;
  const ScalarRow<Program> first(problem, run_start + place + threadIdx.x);
  ptx::await_previous_grid();

  OwnRow<Program, kLongestShortColumn / Columns> columns[Columns];
#pragma unroll
  for (int i = 0; i < Columns; ++i) {
    if (i * kShortColumnThreads >= left) break;
    columns[i].load(problem.width, [&](int input, int position) {
      return first.inputs[input][position * first.steps[input] + i * kShortColumnThreads];
    });
  }
#pragma unroll
  for (int i = 0; i < Columns; ++i) {
    if (i * kShortColumnThreads >= left) break;
    columns[i].store([&](int position, auto result) {
      first.output[position * first.output_step + i * kShortColumnThreads] = result;
    });
  }
}

Status launch_short_columns(const Plan& plan, Stream stream) {
  const ColumnTiles& tiles = plan.columns.cut;
  const int columns = tiles.width / kShortColumnThreads;
  const LaunchShape shape{tiles.count(plan.problem.rows), kShortColumnThreads};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const auto kernel = columns == 1   ? short_columns<Program, 1>
                        : columns == 2 ? short_columns<Program, 2>
                                       : short_columns<Program, 4>;
    return launch_kernel("softmax::short_columns", kernel, shape.starting_early(), stream,
                         plan.problem, tiles);
  });
}

}  // namespace warpsmith::softmax
