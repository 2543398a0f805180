#include "kernels/attention/wgmma_forward.cuh"

namespace warpsmith::attention {

Status launch_wgmma_wide(const Plan& plan, const ForwardMaps& maps, Stream stream) {
  return launch_wgmma_forward</*Narrow=*/false>(plan, maps, stream);
}

}  // namespace warpsmith::attention
