// The copies that Pipeline queues itself, through ctypes.
#pragma once

#include "core/host_copier.h"
#include "kernels/runtime/stream.h"

struct CUevent_st;

extern "C" {
// Queues copies to the current GPU, from pinned memory that its owner may overwrite once `released`
// has passed. The next batch cannot be asked for until then, and the bus would idle between the
// two. So the last copy's final `tail_bytes` are first moved to `tail`, which is pinned, and sent
// from there while the host fetches the next batch.
//
// Returns 0, or a cudaError_t, or -1 if a source is not pinned, in which case nothing is queued.
WS_API int warpsmith_upload(warpsmith::HostCopier* copier, const warpsmith::HostCopy* copies,
                            size_t count, char* tail, size_t tail_bytes, CUstream_st* stream,
                            CUevent_st* released) noexcept;

// Queues a copy to pinned memory, and returns a cudaError_t. PyTorch's own would keep that memory
// from being used again until every later copy on the stream had ended too.
WS_API int warpsmith_download(char* to, const char* from, size_t bytes,
                              CUstream_st* stream) noexcept;
}
