#include "kernels/runtime/bad_index.h"

#include <atomic>
#include <mutex>

#include "kernels/runtime/cuda_status.h"

namespace warpsmith {
namespace {

std::atomic<BadIndex*> the_report{nullptr};

Status allocate(void*& memory) {
  // The first use may be inside a graph's capture, which forbids allocations unless told.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  WS_RETURN_IF_FAILED(check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "pinning memory"));
  const cudaError_t error =
      cudaHostAlloc(&memory, sizeof(BadIndex), cudaHostAllocPortable | cudaHostAllocMapped);
  WS_RETURN_IF_FAILED(check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "pinning memory"));
  return check_cuda(error, "pinning memory");
}

}  // namespace

Status bad_index_report(BadIndex*& report) {
  static std::mutex making;
  if (the_report == nullptr) {
    const std::lock_guard lock(making);
    if (the_report == nullptr) {
      void* memory = nullptr;
      WS_RETURN_IF_FAILED(allocate(memory));
      the_report = new (memory) BadIndex{};
    }
  }
  report = the_report;
  return {};
}

bool take_bad_index(int64_t& index) {
  BadIndex* report = the_report;
  if (report == nullptr || report->is_reported == 0) return false;
  index = report->index;
  report->is_reported = 0;
  return true;
}

}  // namespace warpsmith
