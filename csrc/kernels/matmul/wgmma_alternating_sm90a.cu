// The Hopper kernel, in the shapes with two consumers that take a tile each.
#include "kernels/matmul/wgmma_dense.cuh"

namespace warpsmith::matmul {

template Status launch_wgmma_shape<0>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<1>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<2>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);

}  // namespace warpsmith::matmul
