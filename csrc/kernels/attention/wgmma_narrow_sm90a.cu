#include "kernels/attention/wgmma_forward.cuh"

namespace warpsmith::attention {

Status launch_wgmma_narrow(const Plan& plan, const ForwardMaps& maps, Stream stream) {
  return launch_wgmma_forward</*Narrow=*/true>(plan, maps, stream);
}

}  // namespace warpsmith::attention
