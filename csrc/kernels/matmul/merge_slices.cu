// Split K: adds up each split tile's partial sums, in a fixed order, and runs the epilogue.
//
// A thread takes four columns from each half of a tile's row. The sums were written a moment ago,
// so they come from L2.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

constexpr int kMergeThreads = 128;

template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_slices(const __grid_constant__ Problem problem, Divisor strips, Divisor rows) {
  const Tiling& tiling = problem.tiling;
  const auto [line, strip] = strips.divide_as<uint32_t>(thread_in_grid());
  const auto [tile, row] = rows.divide_as(line);
  Job job = tiling.job(tiling.whole_patches + tile);
  const int column = 4 * strip;
  ptx::await_previous_grid();
  if (tile >= tiling.split_tiles() || job.row + row >= problem.m ||
      job.column + column >= problem.n)
    return;

  float sums[2][4] = {};
#pragma unroll 4
  for (int slice = 0; slice < tiling.slices; ++slice) {
    const float* partials = partial_row(problem, slice * tiling.split_tiles() + tile, row) + column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pack<float> pack = load_pack<4>(partials + half * problem.half_width());
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[half][i] += pack[i];
    }
  }
  job.partial = -1;
  finish_strips<T>(problem, job, row, column, Pack<float>::of(sums[0]), Pack<float>::of(sums[1]));
}

Status launch_merge_slices(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const Divisor strips(problem.half_width() / 4);
  const Divisor rows(smaller(problem.tiling.tile_rows, problem.m));
  const int64_t threads = problem.tiling.split_tiles() * rows.value() * strips.value();
  const LaunchShape shape{ceil_div(threads, kMergeThreads), kMergeThreads};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::merge_slices", merge_slices<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem, strips, rows);
  });
}

}  // namespace warpsmith::matmul
