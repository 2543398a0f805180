// Step 1: one thread a result, which reads a row of a and a column of b from global memory.
//
// The two forms differ only in which result a thread takes. In the naive one, a warp's 32 threads
// take 32 rows, so each load of `a` touches 32 sectors and uses one element of each. Coalesced,
// they take 32 columns: they share one element of a, and read adjacent elements of b.
#include "device/grid.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

template <class T>
WS_DEVICE float dot(const Matrix<T>& a, const Matrix<T>& b) {
  float sum = 0.0F;
  for (int k = 0; k < a.depth; ++k) sum += to_float(*a.address(0, k)) * to_float(*b.address(0, k));
  return sum;
}

template <class T, bool Coalesced>
__global__ void __launch_bounds__(kElementThreads) naive(const __grid_constant__ Problem problem) {
  const int64_t results = int64_t{problem.m} * problem.n;
  if (thread_in_grid() >= problem.batches * results) return;
  const int batch = thread_in_grid() / results;
  const int64_t place = thread_in_grid() % results;
  const int row = Coalesced ? place / problem.n : place % problem.m;
  const int column = Coalesced ? place % problem.n : place / problem.m;

  const Panels<T> panels(problem, {batch, row, column});
  const float sum = dot(panels.a, panels.b[0]);
  const float up = problem.epilogue.gated ? dot(panels.a, panels.b[1]) : 0.0F;
  Addends<T, 1> addends;
  addends.load(problem, batch, row, column);
  finish_strip<T, 1>(problem, batch, row, column, {sum}, {up}, addends);
}

Status launch_naive(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::naive", naive<typename decltype(tag)::Type, false>,
                         {plan.blocks, kElementThreads}, stream, plan.problem);
  });
}

Status launch_coalesced(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::coalesced", naive<typename decltype(tag)::Type, true>,
                         {plan.blocks, kElementThreads}, stream, plan.problem);
  });
}

}  // namespace warpsmith::matmul
