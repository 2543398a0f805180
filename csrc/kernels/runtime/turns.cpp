#include "kernels/runtime/turns.h"

namespace warpsmith {

Status Turns::take(const char* name, Stream stream, const std::function<Status()>& enqueue) {
  int device = 0;
  WS_RETURN_IF_FAILED(check_cuda(cudaGetDevice(&device), name));
  const std::lock_guard lock(mutex_);
  Last& last = last_[device];
  if (last.ended == nullptr)
    WS_RETURN_IF_FAILED(
        check_cuda(cudaEventCreateWithFlags(&last.ended, cudaEventDisableTiming), name));

  cudaStreamCaptureStatus status{};
  Last own{last.ended, 0, stream.handle};
  WS_RETURN_IF_FAILED(
      check_cuda(cudaStreamGetCaptureInfo(stream.handle, &status, &own.capture), name));
  // In a graph the wait and the record must be nodes, to happen at each replay.
  const bool captures = status == cudaStreamCaptureStatusActive;
  if (!captures || own.capture != last.capture || own.stream != last.stream) {
    const unsigned flags = captures ? cudaEventWaitExternal : cudaEventWaitDefault;
    WS_RETURN_IF_FAILED(check_cuda(cudaStreamWaitEvent(stream.handle, last.ended, flags), name));
  }
  last = own;
  WS_RETURN_IF_FAILED(enqueue());
  const unsigned flags = captures ? cudaEventRecordExternal : cudaEventRecordDefault;
  return check_cuda(cudaEventRecordWithFlags(last.ended, stream.handle, flags), name);
}

}  // namespace warpsmith
