#include "kernels/norm/programs.cuh"
#include "kernels/rows/launch.cuh"

namespace warpsmith::norm {

Status launch_layer(const Plan& plan, void* partials, Stream stream) {
  return dispatch_forward</*Centred=*/true>(plan, [&](auto tag) {
    return rows::launch<typename decltype(tag)::Type>(plan, plan.problem, partials, stream);
  });
}

}  // namespace warpsmith::norm
