#include "kernels/matmul/wgmma.cuh"

namespace warpsmith::matmul {

template Status launch_wgmma_shape<11>(const Plan&, const TensorMaps&, uint64_t, Stream);
template Status launch_wgmma_shape<12>(const Plan&, const TensorMaps&, uint64_t, Stream);
template Status launch_wgmma_shape<15>(const Plan&, const TensorMaps&, uint64_t, Stream);

}  // namespace warpsmith::matmul
