// A block adds up 32 vectors of each of one group's rows. Its warps take the rows in turn.
#include "device/ptx/dependent_launch.cuh"
#include "device/strip.cuh"
#include "kernels/experts/jobs.cuh"
#include "kernels/experts/slots.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

// The problem is that of a gradient with one row.
template <class T>
__global__ void __launch_bounds__(kSlotThreads)
    group_sums(const __grid_constant__ Problem problem, const float* factors) {
  constexpr int N = kVectorWidth<T>;
  __shared__ float of_warps[kSlotWarps][N][kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  ptx::await_previous_grid();
  GroupedJobs<true> jobs(problem);
  jobs.seek(blockIdx.x);
  const GroupJob job = jobs.job(blockIdx.x);
  const int column = job.column + lane * N;

  float sums[N] = {};
#pragma unroll 2
  for (int row = job.first + warp; row < job.first + job.count; row += kSlotWarps) {
    const T* source =
        static_cast<const T*>(problem.b.data) + problem.b.source_of(row) * problem.b.pitch;
    const float factor = factors == nullptr ? 1 : factors[row];
    float values[N];
    widen(load_strip<N>(source + column, problem.n - column), values);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) of_warps[warp][i][lane] = sums[i];
  __syncthreads();
  if (warp > 0) return;
#pragma unroll 1
  for (int other = 1; other < kSlotWarps; ++other) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += of_warps[other][i][lane];
  }
  store_strip(static_cast<T*>(problem.output) + int64_t{job.batch} * problem.n + column, sums,
              problem.n - column);
}

Status launch(const SlotPlan<GroupSumArgs>& plan, void* /*workspace*/, Stream stream) {
  const GroupSumArgs& args = plan.args;
  const DType dtype = args.output.dtype;
  const auto width = static_cast<int>(args.output.sizes[1]);
  Problem problem{{},
                  {args.input.data, width, args.tokens},
                  args.sizes,
                  static_cast<int>(args.output.sizes[0]),
                  static_cast<int>(args.rows),
                  1,
                  width};
  problem.output = args.output.data;
  GroupTiling& tiling = problem.tiling;
  tiling.tile_columns = kWarpSize * vector_width(dtype);
  tiling.across = static_cast<int>(ceil_div(width, tiling.tile_columns));
  tiling.per_band = Divisor(tiling.across);
  const LaunchShape shape{plan.blocks, kSlotThreads};
  return dispatch_floating(dtype, [&](auto tag) {
    return launch_kernel("experts::group_sums", group_sums<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem, args.factors);
  });
}

}  // namespace warpsmith::experts
