#include "kernels/runtime/transfers.h"

#include <cuda_runtime_api.h>

#include <algorithm>

namespace {

bool is_pinned(const warpsmith::HostCopy& copy) {
  cudaPointerAttributes attributes{};
  return cudaPointerGetAttributes(&attributes, copy.from) == cudaSuccess &&
         attributes.type == cudaMemoryTypeHost;
}

}  // namespace

int warpsmith_upload(warpsmith::HostCopier* copier, const warpsmith::HostCopy* copies, size_t count,
                     char* tail, size_t tail_bytes, CUstream_st* stream,
                     CUevent_st* released) noexcept {
  if (!std::all_of(copies, copies + count, is_pinned)) {
    cudaGetLastError();
    return -1;
  }
  const warpsmith::HostCopy& last = copies[count - 1];
  const size_t head_bytes = last.bytes - tail_bytes;
  for (const warpsmith::HostCopy* copy = copies; copy != copies + count; ++copy) {
    const size_t bytes = copy == &last ? head_bytes : copy->bytes;
    cudaMemcpyAsync(copy->to, copy->from, bytes, cudaMemcpyHostToDevice, stream);
  }
  cudaEventRecord(released, stream);
  const warpsmith::HostCopy aside{tail, last.from + head_bytes, tail_bytes};
  if (!warpsmith_copy(copier, &aside, 1)) return cudaErrorMemoryAllocation;
  cudaMemcpyAsync(last.to + head_bytes, tail, tail_bytes, cudaMemcpyHostToDevice, stream);
  return cudaGetLastError();
}

int warpsmith_download(char* to, const char* from, size_t bytes, CUstream_st* stream) noexcept {
  cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream);
  return cudaGetLastError();
}
