// Step 2: the maximum and the sum in one pass.
//
// A thread keeps a running maximum, and rescales its sum whenever that rises (MaxAndExpSum). Such
// pairs merge in any order, so the block needs one reduction, and the row is read twice, not three
// times. The loads are still narrow.
#include "device/block.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

template <class Program>
__global__ void online(const __grid_constant__ Problem problem) {
  using Reducer = typename Program::Reducer;
  const ScalarRow<Program> row(problem, blockIdx.x);

  auto state = Reducer::identity();
  for (int64_t i = threadIdx.x; i < problem.width; i += blockDim.x) state = row.push(state, i);

  const typename Program::Map map(block_reduce<Reducer>(state));
  for (int64_t i = threadIdx.x; i < problem.width; i += blockDim.x) row.write(i, map);
}

Status launch_online(const Plan& plan, Stream stream) {
  return dispatch(plan, [&](auto program) {
    return launch_kernel("softmax::online", online<decltype(program)>,
                         {plan.problem.rows, plan.threads}, stream, plan.problem);
  });
}

}  // namespace warpsmith::softmax
