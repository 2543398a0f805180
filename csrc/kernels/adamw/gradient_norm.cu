// Each block adds up the squares of a piece of one array, and a last block adds up those sums.
// Memory bounds it.
#include "kernels/adamw/gradient_norm.h"

#include "device/block.cuh"
#include "device/reducers.cuh"
#include "device/strip.cuh"
#include "kernels/runtime/batch.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::adamw {

using Arrays = Batch<Array, kNormElements>;

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_squares(const __grid_constant__ Arrays arrays, float* sums) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kLoads = 4;
  int64_t begin;
  const Array& own = arrays.own(begin);
  const T* data = static_cast<const T*>(own.data) + begin;
  const int count = static_cast<int>(smaller<int64_t>(own.count - begin, kNormElements));
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * N; first < count; first += kLoads * kThreads * N) {
    Pack<T> packs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      packs[i] = load_strip<N>(data + first + i * kThreads * N, count - first - i * kThreads * N);
#pragma unroll
    for (const Pack<T>& pack : packs) {
      float values[N];
      widen(pack, values);
#pragma unroll
      for (const float value : values) sum = fmaf(value, value, sum);
    }
  }
  sum = block_reduce<Sum>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void root_of_sum(const float* sums, int64_t count, float* norm) {
  float sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += sums[i];
  sum = block_reduce<Sum>(sum);
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

Status launch(const NormPlan& plan, void* workspace, Stream stream) {
  auto* const sums = static_cast<float*>(workspace);
  int64_t count = 0;
  WS_RETURN_IF_FAILED(Arrays::for_each(plan.args.arrays, [&](const Arrays& arrays, int blocks) {
    float* const own = sums + count;
    count += blocks;
    return dispatch_floating(plan.args.dtype, [&](auto tag) {
      return launch_kernel("adamw::sum_squares", sum_squares<typename decltype(tag)::Type>,
                           {blocks, kThreads}, stream, arrays, own);
    });
  }));
  return launch_kernel("adamw::root_of_sum", root_of_sum, {1, 4 * kThreads}, stream,
                       static_cast<const float*>(sums), count, plan.args.norm);
}

}  // namespace warpsmith::adamw
