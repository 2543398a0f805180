#include "kernels/cross_entropy/programs.cuh"
#include "kernels/rows/launch.cuh"

namespace warpsmith::cross_entropy {

Status launch_gradient(const Plan& plan, Stream stream) {
  return dispatch<Gradient>(plan, [&](auto tag) {
    return rows::launch<typename decltype(tag)::Type>(plan, plan.problem, nullptr, stream);
  });
}

Status launch_fused(const Plan& plan, void* partials, Stream stream) {
  return dispatch<Both>(plan, [&](auto tag) {
    return rows::launch<typename decltype(tag)::Type>(plan, plan.problem, partials, stream);
  });
}

}  // namespace warpsmith::cross_entropy
