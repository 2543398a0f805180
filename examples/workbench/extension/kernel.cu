// A block takes a row. This file includes nothing of PyTorch's, and so compiles in seconds.
#include "device/block.cuh"
#include "device/reducers.cuh"
#include "kernel.h"

__global__ void row_norms_kernel(const float* matrix, float* norms, int64_t width) {
  const float* row = matrix + blockIdx.x * width;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) squares += row[i] * row[i];
  squares = warpsmith::block_reduce<warpsmith::Sum>(squares);
  if (threadIdx.x == 0) norms[blockIdx.x] = sqrtf(squares);
}

cudaError_t launch_row_norms(const float* matrix, float* norms, int64_t rows, int64_t width,
                             cudaStream_t stream) {
  if (rows > 0) row_norms_kernel<<<rows, 256, 0, stream>>>(matrix, norms, width);
  return cudaGetLastError();
}
