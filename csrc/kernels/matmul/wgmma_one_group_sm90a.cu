// The Hopper kernel, in the shapes with one consumer.
#include "kernels/matmul/wgmma_dense.cuh"

namespace warpsmith::matmul {

template Status launch_wgmma_shape<9>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<10>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<11>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<12>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<13>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);
template Status launch_wgmma_shape<14>(const Plan&, const WgmmaParams<TensorMaps>&, Stream);

}  // namespace warpsmith::matmul
