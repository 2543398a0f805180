// What step.cu does before it attends, for steps with more tokens than that kernel takes. A warp
// takes a few heads of one token, and latency bounds it.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/step_heads.cuh"
#include "kernels/attention/step_keys.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kStoreWarps = 4;
inline constexpr int kWarpHeads = 4;

WS_HOST_DEVICE int store_blocks_a_token(const StepProblem& problem) {
  return static_cast<int>(
      ceil_div(problem.key_heads * (problem.group + 2), kStoreWarps * kWarpHeads));
}

template <class T, int Width>
__global__ void __launch_bounds__(kStoreWarps* kWarpSize)
    store(const __grid_constant__ StepProblem problem, const int* slots) {
  const int token = blockIdx.x / store_blocks_a_token(problem);
  const int warp =
      blockIdx.x % store_blocks_a_token(problem) * kStoreWarps + threadIdx.x / kWarpSize;
  const int queries = problem.key_heads * problem.group;
  // The heads are numbered through the queries', the keys' and the values'.
  const auto locate = [&](int i, int& head) {
    head = smaller(warp * kWarpHeads + i, queries + 2 * problem.key_heads - 1);
    if (head < queries) return kQuery;
    const Role role = head - queries < problem.key_heads ? kKey : kValue;
    head -= queries + (role - kKey) * problem.key_heads;
    return role;
  };
  const HeadRotator<T, Width> rotator(problem, token);
  ptx::admit_next_grid();
  ptx::await_previous_grid();

  typename HeadRotator<T, Width>::Head given[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    int head;
    const Role role = locate(i, head);
    given[i] =
        rotator.load(static_cast<const T*>(problem.newest[role]) + token * problem.pitches[role] +
                     head * (role == kQuery ? problem.query_pitch : problem.head_size));
  }
  const auto tables = rotator.load_tables();
  const int slot = slots[token];
  const bool has_slot = slot >= 0 && slot < problem.pages * problem.page_size.value();
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    if (warp * kWarpHeads + i >= queries + 2 * problem.key_heads) return;
    int head;
    const Role role = locate(i, head);
    if (role != kQuery && !has_slot) return;
    T* const target = role == kQuery ? static_cast<T*>(problem.output) +
                                           (int64_t{token} * queries + head) * problem.head_size
                                     : cached_head<T>(problem, role - kKey, slot, head);
    rotator.store(rotator.rotated(role, given[i], tables), target);
  }
}

template <class T>
auto store_for(int width) {
  return width == 64 ? store<T, 64> : width == 128 ? store<T, 128> : store<T, 256>;
}

Status launch(const StorePlan& plan, void* /*workspace*/, Stream stream) {
  const StepProblem& problem = plan.problem;
  const int width = step_shape(problem.head_size).width;
  const LaunchShape shape{int64_t{problem.sequences} * store_blocks_a_token(problem),
                          kStoreWarps * kWarpSize};
  const auto kernel =
      plan.dtype == DType::kFloat16 ? store_for<Half>(width) : store_for<BFloat16>(width);
  return launch_kernel("attention::store", kernel, shape.in_chain(), stream, problem, plan.slots);
}

}  // namespace warpsmith::attention
