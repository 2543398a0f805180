#include "kernels/cross_entropy/programs.cuh"
#include "kernels/rows/cluster.cuh"

namespace warpsmith::cross_entropy {

Status launch_cluster(const Plan& plan, Stream stream) {
  return dispatch<Both>(plan, [&](auto tag) {
    return rows::launch_cluster<typename decltype(tag)::Type>(plan, plan.problem, stream);
  });
}

}  // namespace warpsmith::cross_entropy
