#pragma once

#include <vector>

#include "core/portable.h"

struct CUstream_st;  // what cudaStream_t points to, so that callers need no CUDA header

namespace warpsmith {

// What one launch asks of the GPU, and how many such blocks an SM can hold.
struct KernelReport {
  const char* name = "";
  int64_t blocks = 0;
  int threads = 0;
  int cluster = 1;
  int registers = 0;
  int shared_bytes = 0;
  int local_bytes = 0;
  int blocks_per_sm = 0;
  double occupancy = 0;
  const char* limited_by = "";
};

// Where a launcher sends its kernels: to a CUDA stream of the current device or, if `describe` is
// set, only to that list.
struct Stream {
  CUstream_st* handle = nullptr;
  std::vector<KernelReport>* describe = nullptr;
};

}  // namespace warpsmith
