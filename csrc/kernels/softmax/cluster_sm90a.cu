#include "kernels/rows/cluster.cuh"
#include "kernels/softmax/held.cuh"

namespace warpsmith::softmax {

Status launch_cluster(const Plan& plan, Stream stream) {
  return dispatch(plan, [&](auto program) {
    return rows::launch_cluster<AlongRow<decltype(program)>>(plan, plan.problem, stream);
  });
}

}  // namespace warpsmith::softmax
