// Step 5: cp.async with several stages. This is the float32 kernel.
//
// Tiles arrive in shared memory while earlier ones are multiplied, and pass through no register,
// which leaves room for 8 x 16 results a thread. An operand whose K is contiguous is copied an
// element at a time, to turn it on the way. Read along K instead, both factors of a multiply-add
// would come from the same register bank, which measured 27% slower. The multiply-add units bound
// it.
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/outer_product.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::matmul {

constexpr TileSize kTile = kPipelinedTile;
constexpr int kStages = 3;
using WideProducts = OuterProducts<kTile.rows, kTile.columns, 16>;
// Rows lie side by side. With 4 of padding, a warp's 4 rows by 8 of K fall in different banks.
using Tile = PaddedTile<float, kTile.rows, kTile.depth, true, 4>;

template <bool TransposedA, bool TransposedB>
__global__ void __launch_bounds__(WideProducts::kThreads, 2)
    pipelined(const __grid_constant__ Problem problem) {
  const Job job = problem.tiling.job(blockIdx.x);
  StageLoader<Tile, TransposedA, Tile, TransposedB, WideProducts::kThreads> loader(problem, job);
  auto* ring = dynamic_shared<Stage<Tile, Tile>>();
  WideProducts products;
  ptx::await_previous_grid();

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) loader.fetch(ring[step]);
#pragma unroll 1
  for (int step = 0, current = 0, last = kStages - 1; step < job.steps; ++step) {
    ptx::wait_for_copy_groups<kStages - 2>();
    // One barrier says both that this stage has landed and that all warps have left the last.
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTile.depth; ++k) {
      loader.fetch(ring[last], k, kTile.depth);
      products.add(ring[current].a.at(0, k), ring[current].b.at(0, k));
    }
    last = current;
    current = current + 1 == kStages ? 0 : current + 1;
  }
  // The last steps fetched past the job's end, which spares the loop a branch.
  ptx::wait_for_copies();
  __syncthreads();
  products.finish<float>(problem, job);
}

Status launch_pipelined(const Plan& plan, Stream stream) {
  // The accumulators take the ring's place at the end.
  constexpr int kBytes = larger<int>(kStages * sizeof(Stage<Tile, Tile>),
                                     AccumulatorTile<kTile.rows, kTile.columns>::kBytes);
  const LaunchShape shape{plan.blocks, WideProducts::kThreads, kBytes};
  return with_layouts(plan.problem, [&](auto a, auto b) {
    return launch_kernel("matmul::pipelined", pipelined<decltype(a)::value, decltype(b)::value>,
                         shape.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::matmul
