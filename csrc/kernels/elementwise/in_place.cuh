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

template <class T, class F, template <class> class Read, class Position, int Packs>
__global__ void __launch_bounds__(kThreads / Packs)
    vectorized_in_place(const __grid_constant__ Problem problem) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kSpacing = kThreads / Packs * N;
  const Position start = Position{blockIdx.x} * (kThreads * N) + threadIdx.x * N;
  const auto count = static_cast<Position>(problem.count);
  ptx::await_previous_grid();
  if (start >= count) return;
  // A pack past the end repeats the first, so that no branch parts the loads.
  const auto first_of = [&](int pack) -> Position {
    return start + pack * kSpacing < count ? start + pack * kSpacing : start;
  };

  Read<T> reads[F::kInputs][Packs];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack)
      reads[i][pack] = {problem.inputs[i], first_of(pack), count};
  }
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    Pack<T> inputs[F::kInputs];
    Pack<T> outputs[F::kOutputs];
#pragma unroll
    for (int i = 0; i < F::kInputs; ++i) inputs[i] = reads[i][pack].get();
    resolve<T>(F{}, problem.formula, [&](auto function) {
      apply_to_packs<decltype(function)>(problem.formula, inputs, outputs);
    });
#pragma unroll
    for (int i = 0; i < F::kOutputs; ++i) {
      if (F::writes(problem.outputs, i))
        store_clipped(static_cast<T*>(problem.outputs[i]), first_of(pack), count, outputs[i]);
    }
  }
}

template <template <class> class Read, class Position, int Packs>
Status launch_in_place(const char* name, const Plan& plan, Stream stream) {
  return dispatch(plan, [&](auto element, auto function) {
    using T = decltype(element);
    const LaunchShape shape{ceil_div(plan.problem.count, kThreads * kVectorWidth<T>),
                            kThreads / Packs};
    return launch_kernel(name, vectorized_in_place<T, decltype(function), Read, Position, Packs>,
                         shape.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::elementwise
