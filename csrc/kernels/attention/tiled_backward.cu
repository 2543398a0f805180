#include "kernels/attention/backward.cuh"

namespace warpsmith::attention {

Status launch_tiled(const GradientPlan& plan, Stream stream) {
  return launch_backward</*TensorCores=*/false>("attention::tiled", plan, stream);
}

}  // namespace warpsmith::attention
