// A thread moves one vector, or one element, of a key or a value to its slot. For an fp8 cache
// it rounds four elements, or one.
#include "device/fragment.cuh"
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/fp8.cuh"
#include "kernels/attention/append.h"
#include "kernels/attention/problem.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kAppendThreads = 256;

// The codes of the elements that make up the cache's unit number `index` of the tokens.
template <class Unit>
WS_DEVICE Unit rounded(const Appended& tensor, DType dtype, int64_t index, int64_t head) {
  const float scale = tensor.scales == nullptr ? 1 : tensor.scales[head];
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Unit); ++i)
    codes |= ptx::round_to_e4m3(load_as(dtype, tensor.tokens, index * sizeof(Unit) + i) / scale, 0)
             << 8 * i;
  return codes;
}

template <class Unit, bool IsFp8 = false>
__global__ void __launch_bounds__(kAppendThreads)
    append(const __grid_constant__ AppendProblem problem) {
  const int64_t index = thread_in_grid();
  const bool is_value = index >= problem.key_units;
  const Appended& tensor = problem.tensors[is_value];
  const auto [line, column] = tensor.width.divide(is_value ? index - problem.key_units : index);
  const auto [token, head] = problem.heads.divide(line);
  ptx::await_previous_grid();
  if (index >= problem.units) return;

  const int64_t* from = tensor.token_strides;
  const int64_t source = token * from[0] + head * from[1] + column * from[2];
  Unit unit;
  if constexpr (IsFp8) {
    unit = rounded<Unit>(tensor, problem.dtype, source, head);
  } else {
    unit = static_cast<const Unit*>(tensor.tokens)[source];
  }
  const int64_t place = token * problem.slot_stride;
  const int64_t slot = problem.wide_slots ? static_cast<const int64_t*>(problem.slots)[place]
                                          : static_cast<const int*>(problem.slots)[place];
  if (slot < 0 || slot >= problem.capacity) return;
  const auto [page, offset] = problem.page_size.divide(slot);
  const int64_t* to = tensor.cache_strides;
  static_cast<Unit*>(tensor.cache)[page * to[0] + offset * to[1] + head * to[2] + column * to[3]] =
      unit;
}

Status launch(const AppendPlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{ceil_div(plan.problem.units, kAppendThreads), kAppendThreads};
  const auto kernel = plan.is_fp8
                          ? (plan.unit_bytes == 1 ? append<uint8_t, true> : append<uint32_t, true>)
                      : plan.unit_bytes == 2 ? append<uint16_t>
                      : plan.unit_bytes == 4 ? append<uint32_t>
                                             : append<uint4>;
  return launch_kernel("attention::append", kernel, shape.starting_early(), stream, plan.problem);
}

}  // namespace warpsmith::attention
