// Step 3 for inputs that are broadcast, sliced or misaligned.
//
// A thread still owns aligned vectors of the output. It finds each input's elements with one index
// calculation a vector, and reads them where they lie.
#pragma once

#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/strided_read.cuh"
#include "kernels/elementwise/functions.cuh"
#include "kernels/elementwise/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::elementwise {

template <class T, class F, template <class> class Read, class Position>
__global__ void __launch_bounds__(kThreads)
    vectorized_in_place(const __grid_constant__ Problem problem) {
  const auto first = static_cast<Position>(thread_in_grid() * kVectorWidth<T>);
  const auto count = static_cast<Position>(problem.count);
  ptx::await_previous_grid();
  if (first >= count) return;

  Read<T> reads[F::kInputs];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) reads[i] = {problem.inputs[i], first, count};
  Pack<T> inputs[F::kInputs];
  Pack<T> outputs[F::kOutputs];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) inputs[i] = reads[i].get();
  apply_to_packs<F>(problem.formula, inputs, outputs);
#pragma unroll
  for (int i = 0; i < F::kOutputs; ++i) {
    store_clipped(static_cast<T*>(problem.outputs[i]), first, count, outputs[i]);
  }
}

template <template <class> class Read, class Position = uint32_t>
Status launch_in_place(const char* name, const Plan& plan, Stream stream) {
  return dispatch(plan, [&](auto element, auto function) {
    using T = decltype(element);
    using F = decltype(function);
    const int64_t blocks = ceil_div(plan.problem.count, kThreads * kVectorWidth<T>);
    return launch_kernel(name, vectorized_in_place<T, F, Read, Position>,
                         LaunchShape{blocks, kThreads}.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::elementwise
