// A thread moves one vector, or one element, of a key or a value to its slot.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/append.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kAppendThreads = 256;

template <class Unit>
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
  const Unit unit =
      static_cast<const Unit*>(tensor.tokens)[token * from[0] + head * from[1] + column * from[2]];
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
  const auto kernel = plan.unit_bytes == 2   ? append<uint16_t>
                      : plan.unit_bytes == 4 ? append<uint32_t>
                                             : append<uint4>;
  return launch_kernel("attention::append", kernel, shape.starting_early(), stream, plan.problem);
}

}  // namespace warpsmith::attention
