// Decoding in one launch, for sequences that are short, or about as many as the SMs.
//
// A block takes one head of one sequence. Its warps share the keys, and merge their results in
// shared memory. That saves a second kernel, but the longest sequence sets the time.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/decoding.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/part.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

template <class Engine>
__global__ void __launch_bounds__(kMostDecodingWarps* kWarpSize, Engine::kWidth == 64 ? 2 : 1)
    block_decoding(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
                   const __grid_constant__ Split split) {
  if constexpr (kIsBuilt<Engine>) {
    const int warp = __shfl_sync(kEveryLane, threadIdx.x / kWarpSize, 0);
    const int warps = blockDim.x / kWarpSize;
    const int sample = blockIdx.x / split.streams;
    const int key_head = blockIdx.x % split.streams / split.row_tiles;
    const int group_rows = problem.group * problem.queries;
    const int first_row = key_head * group_rows + blockIdx.x % split.row_tiles * kWarpRows;
    const int end_row = smaller(first_row + kWarpRows, (key_head + 1) * group_rows);
    const auto partials_of = [&](int owner) {
      return reinterpret_cast<float*>(shared_of_warp<Engine>(owner, split.stages));
    };
    ptx::await_previous_grid();

    const SeenKeys seen(problem, paging, sample);
    if (seen.rows.queries.length == 0) return;
    const int chunks = seen.chunks();
    attend<Engine>(problem, paging, split,
                   {sample, key_head, first_row, end_row, warp * chunks / warps,
                    (warp + 1) * chunks / warps, partials_of(warp)});
    __syncthreads();
    for (int row = first_row + warp; row < end_row; row += warps) {
      if (!seen.rows.has(problem, row)) continue;
      Part<Engine::kWidth / kWarpSize> part;
      part.absorb(partials_of(0) + (row - first_row) * split.pitch(),
                  partials_of(1) - partials_of(0), warps, Exponents(problem));
      part.finish(problem, sample, row, seen.rows.offset(problem, problem.output, sample, row));
    }
  }
}

Status launch_block_decoding(const Plan& plan, Stream stream) {
  return dispatch_engine<true>(plan.problem.dtype, plan.width, [&](auto tag) {
    const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
    return launch_kernel("attention::block_decoding", block_decoding<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, plan.problem, plan.paging, plan.split);
  });
}

}  // namespace warpsmith::attention
