// Step 1: softmax as its formula reads, with a block a row.
//
// One pass finds the maximum, a second sums the exponentials, a third writes them. The row is read
// three times, an element a thread, and a wide one has left the cache before the next pass comes.
#include "device/block.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

template <class Program>
__global__ void three_pass(const __grid_constant__ Problem problem) {
  const ScalarRow<Program> row(problem, blockIdx.x);

  float max = Max::identity();
  for (int64_t i = threadIdx.x; i < problem.width; i += blockDim.x) {
    max = Max::merge(max, row.read(i));
  }
  max = block_reduce<Max>(max);

  float sum = 0.0F;
  for (int64_t i = threadIdx.x; i < problem.width; i += blockDim.x) {
    sum += Program::Math::exp(row.read(i) - max);
  }
  sum = block_reduce<Sum>(sum);

  const typename Program::Map map({max, sum});
  for (int64_t i = threadIdx.x; i < problem.width; i += blockDim.x) row.write(i, map);
}

Status launch_three_pass(const Plan& plan, Stream stream) {
  return dispatch_forward(plan, [&](auto program) {
    return launch_kernel("softmax::three_pass", three_pass<decltype(program)>,
                         {plan.problem.rows, plan.threads}, stream, plan.problem);
  });
}

}  // namespace warpsmith::softmax
