// Step 3: one 16-byte vector a thread.
//
// Memory runs at full speed only with about 32 KiB of loads in flight on every SM, which is one
// vector from each of its 2048 threads. More a thread measured 3% slower on an H200 (131 us against
// 127 for silu on 2^27 elements). This kernel is for inputs that lie like the output, and memory
// bandwidth bounds it.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/elementwise/functions.cuh"
#include "kernels/elementwise/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::elementwise {

// A Problem without its indexers: small arguments are quicker to launch.
struct DenseProblem {
  Formula formula;
  int64_t count;
  void* outputs[kMaxOutputs];
  const void* inputs[kMaxInputs];
};

template <class T, class F, int N>
WS_DEVICE void apply_from(const DenseProblem& problem, int64_t first) {
  Pack<T, N> inputs[F::kInputs];
  Pack<T, N> outputs[F::kOutputs];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) {
    inputs[i] = load_pack<N>(static_cast<const T*>(problem.inputs[i]) + first);
  }
  apply_to_packs<F>(problem.formula, inputs, outputs);
#pragma unroll
  for (int i = 0; i < F::kOutputs; ++i) {
    if (F::writes(problem.outputs, i))
      store_pack(static_cast<T*>(problem.outputs[i]) + first, outputs[i]);
  }
}

template <class T, class F>
__global__ void __launch_bounds__(kThreads)
    vectorized(const __grid_constant__ DenseProblem problem) {
  constexpr int N = kVectorWidth<T>;
  const int64_t first = thread_in_grid() * N;
  ptx::await_previous_grid();
  if (first + N <= problem.count) {
    apply_from<T, F, N>(problem, first);
    return;
  }
#pragma unroll 1
  for (int64_t rest = first; rest < problem.count; ++rest) apply_from<T, F, 1>(problem, rest);
}

Status launch_vectorized(const Plan& plan, Stream stream) {
  const Problem& full = plan.problem;
  const DenseProblem problem{full.formula,
                             full.count,
                             {full.outputs[0], full.outputs[1], full.outputs[2]},
                             {full.inputs[0].data, full.inputs[1].data, full.inputs[2].data}};
  const LaunchShape shape{ceil_div(problem.count, kThreads * vector_width(plan.dtype)), kThreads};
  return dispatch_with_activation(plan, [&](auto element, auto function) {
    return launch_kernel("elementwise::vectorized",
                         vectorized<decltype(element), decltype(function)>, shape.starting_early(),
                         stream, problem);
  });
}

}  // namespace warpsmith::elementwise
