#include "kernels/attention/forward.cuh"

namespace warpsmith::attention {

Status launch_tiled(const Plan& plan, Stream stream) {
  return launch_forward</*TensorCores=*/false>("attention::tiled", plan, stream);
}

}  // namespace warpsmith::attention
