#include "kernels/attention/forward.cuh"

namespace warpsmith::attention {

Status launch_mma(const Plan& plan, Stream stream) {
  return launch_forward</*TensorCores=*/true>("attention::mma", plan, stream);
}

}  // namespace warpsmith::attention
