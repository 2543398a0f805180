// The Hopper kernel, in the shapes with two consumers that share a tile.
#include "kernels/matmul/wgmma_dense.cuh"

namespace warpsmith::matmul {

template Status launch_wgmma_shape<3>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<4>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<5>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<6>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<7>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<8>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);

}  // namespace warpsmith::matmul
