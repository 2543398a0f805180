// The Hopper kernel, in the shapes for fp8.
#include "kernels/matmul/wgmma_dense.cuh"

namespace warpsmith::matmul {

template Status launch_wgmma_shape<15>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<16>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<17>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);

}  // namespace warpsmith::matmul
