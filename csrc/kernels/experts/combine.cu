// Each token gathers its slots' results and adds them up. Unlike a scatter with atomics, that is
// repeatable and writes the output once. A warp takes 32 vectors of one token; memory bounds it.
#include "device/ptx/dependent_launch.cuh"
#include "device/strip.cuh"
#include "kernels/experts/slots.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

template <class T>
__global__ void __launch_bounds__(kSlotThreads)
    combine(const __grid_constant__ CombineArgs args, Divisor warps_a_token) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kLoads = 4;
  const Choices& choices = args.choices;
  const int lane = threadIdx.x % kWarpSize;
  const auto [token, part] =
      warps_a_token.divide(int64_t{blockIdx.x} * kSlotWarps + threadIdx.x / kWarpSize);
  const int column = (static_cast<int>(part) * kWarpSize + lane) * N;
  const int left = args.width - column;
  ptx::await_previous_grid();
  if (token * choices.top_k >= choices.slots) return;

  float sums[N] = {};
  if (args.residual != nullptr)
    widen(load_strip<N>(static_cast<const T*>(args.residual) + token * args.width + column, left),
          sums);
  for (int first = 0; first < choices.top_k; first += kWarpSize) {
    // A lane looks up one slot.
    const int count = smaller(choices.top_k - first, kWarpSize);
    const int slot = static_cast<int>(token) * choices.top_k + first + smaller(lane, count - 1);
    const int expert = lane < count ? choices[slot] : choices.groups;
    const int found = args.rows == nullptr ? slot : args.rows[slot];
    const float given =
        args.weights.data == nullptr ? 1 : load_as(args.weights.dtype, args.weights.data, slot);
    const int own_row = choices.is_here(expert) ? found : -1;
    const float own_weight = own_row >= 0 ? given : expert < 0 ? not_a_number() : 0;
#pragma unroll 1
    for (int next = 0; next < count; next += kLoads) {
      Pack<T> strips[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int row = __shfl_sync(0xffffffffU, own_row, next + i);
        strips[i] =
            row < 0
                ? Pack<T>{}
                : load_strip<N>(
                      static_cast<const T*>(args.input) + int64_t{row} * args.width + column, left);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float weight = __shfl_sync(0xffffffffU, own_weight, next + i);
        float values[N];
        widen(strips[i], values);
#pragma unroll
        for (int j = 0; j < N; ++j) sums[j] = fmaf(weight, values[j], sums[j]);
      }
    }
  }
  store_strip(static_cast<T*>(args.output) + token * args.width + column, sums, left);
}

Status launch(const SlotPlan<CombineArgs>& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{plan.blocks, kSlotThreads};
  return dispatch_floating(plan.args.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel("experts::combine", combine<T>, shape.starting_early(), stream, plan.args,
                         Divisor(ceil_div(plan.args.width, kWarpSize * kVectorWidth<T>)));
  });
}

}  // namespace warpsmith::experts
