#pragma once

#include "core/dtype.h"

namespace warpsmith {

// Whether mma.sync multiplies that type. Turing's tensor cores take neither bfloat16 nor TF32.
WS_HOST_DEVICE constexpr bool has_mma(int capability, DType dtype) {
  return capability >= 80 || dtype == DType::kFloat16;
}

// All that selection may know about a GPU. Tests fill one in by hand.
struct DeviceFacts {
  int compute_capability = 0;  // 90 for 9.0
  int sm_count = 0;
  int threads_per_sm = 0;
  int shared_bytes_per_block = 0;  // with the opt-in beyond 48 KiB
  int shared_bytes_per_sm = 0;
  // The architecture that the code for this GPU was compiled for, which is older than the GPU where
  // the driver translates PTX.
  int code_capability = 0;
  bool has_hopper_kernels = false;  // the sm_90a files were built, and this GPU runs them
  // The most blocks of any size that a cluster can have. A share of a GPU (MIG, MPS) takes fewer.
  int cluster_blocks = 1;
  const char* name = "";  // lives as long as the process

  bool has_mma(DType dtype) const { return warpsmith::has_mma(code_capability, dtype); }
  bool has_fp8_mma() const { return code_capability >= 89; }
  // Whether a kernel can start before the one ahead of it has finished.
  bool has_dependent_launch() const { return code_capability >= 90; }
  // The shared memory that the driver keeps for itself beside each block's.
  int reserved_bytes() const { return compute_capability >= 80 ? 1024 : 0; }
  int64_t resident_threads() const { return int64_t{sm_count} * threads_per_sm; }
};

}  // namespace warpsmith
