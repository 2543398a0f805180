#include "kernels/cross_entropy/programs.cuh"
#include "kernels/rows/launch.cuh"

namespace warpsmith::cross_entropy {

Status launch_loss(const Plan& plan, void* partials, Stream stream) {
  return dispatch_loss(plan, [&](auto tag) {
    return rows::launch<typename decltype(tag)::Type>(plan, plan.problem, partials, stream);
  });
}

}  // namespace warpsmith::cross_entropy
