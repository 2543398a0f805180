#include "kernels/norm/programs.cuh"
#include "kernels/rows/cluster.cuh"

namespace warpsmith::norm {

Status launch_cluster(const Plan& plan, Stream stream) {
  const auto run = [&](auto tag) {
    return rows::launch_cluster<typename decltype(tag)::Type>(plan, plan.problem, stream);
  };
  return plan.centred ? dispatch_forward<true>(plan, run) : dispatch_forward<false>(plan, run);
}

Status launch_cluster(const GradientPlan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return rows::launch_cluster<Backward<typename decltype(tag)::Type>>(plan, plan.problem, stream);
  });
}

}  // namespace warpsmith::norm
