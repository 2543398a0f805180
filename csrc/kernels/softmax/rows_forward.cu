#include "kernels/rows/launch.cuh"
#include "kernels/softmax/held.cuh"

namespace warpsmith::softmax {

Status launch_rows_forward(const Plan& plan, void* partials, Stream stream) {
  return dispatch_forward(plan, [&](auto program) {
    return rows::launch<AlongRow<decltype(program)>>(plan, plan.problem, partials, stream);
  });
}

}  // namespace warpsmith::softmax
