#include "kernels/norm/programs.cuh"
#include "kernels/rows/launch.cuh"

namespace warpsmith::norm {

Status launch_rows(const GradientPlan& plan, void* partials, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return rows::launch<Backward<typename decltype(tag)::Type>>(plan, plan.problem, partials,
                                                                stream);
  });
}

}  // namespace warpsmith::norm
