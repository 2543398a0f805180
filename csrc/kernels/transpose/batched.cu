// For many small matrices of odd sizes, which would leave tiles part empty and sectors part
// written.
//
// A block takes a few whole matrices, which are one contiguous range on both sides. It reads them
// in the input's order, places each element in shared memory in the output's, and writes vectors.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/launchers.h"

namespace warpsmith::transpose {

constexpr int kInFlight = 8;

struct Matrices {
  int64_t count;  // of all their elements
  int per_block;  // elements again
  int rows;
  int columns;
  // 2^32 over each, rounded up: for numbers this small, the product's high half is the quotient.
  uint32_t inverse_rows;
  uint32_t inverse_columns;

  WS_DEVICE int turned(int position) const {
    const int line = __umulhi(position, inverse_columns);
    const int matrix = __umulhi(line, inverse_rows);
    return (position - line * columns + matrix * (columns - 1)) * rows + line;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) batched(const T* input, T* output, Matrices matrices) {
  const int64_t start = int64_t{blockIdx.x} * matrices.per_block;
  const int count = smaller<int64_t>(matrices.per_block, matrices.count - start);
  T* staged = staged_like(dynamic_shared<char>(), output + start);
  ptx::await_previous_grid();

  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    const T* from = input + start + first;
    T loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) loaded[i] = from[i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) staged[matrices.turned(first + i * kThreads)] = loaded[i];
    }
  }
  __syncthreads();
  stage_out(output + start, staged, count);
}

Status launch_batched(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const auto inverse = [](int64_t n) {
    return static_cast<uint32_t>(ceil_div(int64_t{1} << 32, n));
  };
  const int rows = static_cast<int>(problem.rows);
  const int columns = static_cast<int>(problem.columns);
  const Matrices matrices{plan.count,    plan.matrices_per_block * rows * columns,
                          rows,          columns,
                          inverse(rows), inverse(columns)};
  const LaunchShape shape{ceil_div(plan.count, matrices.per_block), kThreads,
                          matrices.per_block * size_of(plan.dtype) + kVectorBytes};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel("transpose::batched", batched<T>, shape.starting_early(), stream,
                         static_cast<const T*>(problem.input), static_cast<T*>(problem.output),
                         matrices);
  });
}

}  // namespace warpsmith::transpose
