#include "kernels/attention/backward.cuh"

namespace warpsmith::attention {

Status launch_mma(const GradientPlan& plan, Stream stream) {
  return launch_backward</*TensorCores=*/true>("attention::mma", plan, stream);
}

}  // namespace warpsmith::attention
