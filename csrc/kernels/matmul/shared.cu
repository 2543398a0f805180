// Step 2: tiles in shared memory.
//
// A block takes 32 x 32 results and walks along K. At each step it copies a tile of each operand to
// shared memory, where every element is then used 32 times. A thread's two multiply-adds still need
// three loads from there, and those are the limit.
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {
namespace {

constexpr int kSharedRows = kSharedTile.rows;
constexpr int kHalf = kSharedTile.columns / 2;
constexpr int kSharedDepth = kSharedTile.depth;
constexpr int kSharedThreads = kSharedRows * kHalf;

}  // namespace

template <class T>
__global__ void __launch_bounds__(kSharedThreads) shared(const __grid_constant__ Problem problem) {
  // One element of padding lets a warp write down a column without bank conflicts.
  __shared__ float a[kSharedDepth][kSharedRows + 1];
  __shared__ float b[kSharedDepth][2 * kHalf + 1];
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job);
  const int row = threadIdx.x / kHalf;
  const int column = threadIdx.x % kHalf;

  float sums[2] = {};
  for (int start = 0; start < problem.k; start += kSharedDepth) {
    load_tiles<ElementLoad, kSharedRows, 2 * kHalf, kSharedThreads>(a, b, panels, start);
#pragma unroll
    for (int k = 0; k < kSharedDepth; ++k) {
      sums[0] += a[k][row] * b[k][column];
      sums[1] += a[k][row] * b[k][kHalf + column];
    }
    __syncthreads();
  }
  finish_strips<T, 1>(problem, job, row, column, {sums[0]}, {sums[1]});
}

Status launch_shared(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::shared", shared<typename decltype(tag)::Type>,
                         {plan.blocks, kSharedThreads}, stream, plan.problem);
  });
}

}  // namespace warpsmith::matmul
