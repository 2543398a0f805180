// Adds up the rows' losses and their targets' weights, in a fixed order. One block does so, after a
// first kernel where the rows are many.
#include "device/block.cuh"
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/cross_entropy/label.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::cross_entropy {

// A bad target counts as 1, so that it spoils no other row's gradient.
template <class T>
WS_DEVICE float2 losses_and_weights(const TotalArgs& args) {
  float2 sums = SumOfPairs::identity();
#pragma unroll 4
  for (int64_t row = thread_in_grid(); row < args.rows; row += threads_in_grid()) {
    if (args.losses != nullptr) sums.x += args.losses[row];
    if (args.averages) {
      const Label<T> label(args.labels, row, args.classes);
      sums.y += label.is_class() || label.is_ignored ? label.weight : 1.0F;
    }
  }
  return sums;
}

template <class T>
__global__ void __launch_bounds__(kTotalThreads)
    partial_totals(const __grid_constant__ TotalArgs args, float2* partials) {
  ptx::await_previous_grid();
  const float2 sums = block_reduce<SumOfPairs>(losses_and_weights<T>(args));
  if (threadIdx.x == 0) partials[blockIdx.x] = sums;
}

template <class T>
__global__ void __launch_bounds__(kTotalThreads)
    totals(const __grid_constant__ TotalArgs args, float2* partials, int blocks) {
  ptx::await_previous_grid();
  float2 sums = blocks == 0            ? losses_and_weights<T>(args)
                : threadIdx.x < blocks ? partials[threadIdx.x]
                                       : float2{};
  sums = block_reduce<SumOfPairs>(sums);

  auto class_weights = static_cast<float>(args.classes);
  if (args.labels.smoothing > 0 && args.labels.weights.data != nullptr) {
    class_weights = 0.0F;
#pragma unroll 4
    for (int i = threadIdx.x; i < args.classes; i += kTotalThreads) {
      float weight[1];
      rows::read<T>(args.labels.weights, i, weight);
      class_weights += weight[0];
    }
    class_weights = block_reduce<Sum>(class_weights);
  }
  if (threadIdx.x > 0) return;
  const float divisor = args.averages ? sums.y : 1.0F;
  if (args.totals != nullptr) *args.totals = {divisor, class_weights};
  if (args.result.data != nullptr)
    store_as(args.result.dtype, args.result.data, 0, sums.x / divisor);
}

Status launch(const TotalPlan& plan, void* workspace, Stream stream) {
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("cross_entropy: the plan needs a workspace");
  }
  auto* partials = static_cast<float2*>(workspace);
  return dispatch_floating(plan.args.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    WS_RETURN_IF_FAILED(launch_kernel("cross_entropy::partial_totals", partial_totals<T>,
                                      LaunchShape{plan.blocks, kTotalThreads}.starting_early(),
                                      stream, plan.args, partials));
    return launch_kernel("cross_entropy::totals", totals<T>,
                         LaunchShape{1, kTotalThreads}.starting_early(), stream, plan.args,
                         partials, plan.blocks);
  });
}

}  // namespace warpsmith::cross_entropy
