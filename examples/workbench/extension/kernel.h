#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

// The Euclidean norm of each row of a contiguous matrix.
cudaError_t launch_row_norms(const float* matrix, float* norms, int64_t rows, int64_t width,
                             cudaStream_t stream);
