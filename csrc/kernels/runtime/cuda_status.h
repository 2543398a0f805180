#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"

namespace warpsmith {

inline Status check_cuda(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // reported here, so that the next call does not inherit it
  return Status::failure(std::string(what) + ": " + cudaGetErrorString(error) + " (" +
                         cudaGetErrorName(error) + ")");
}

}  // namespace warpsmith
