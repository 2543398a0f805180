// Pipeline's upload of a pinned batch whose owner may overwrite it as soon as it is let go.
//
// The next batch cannot be asked for until this one has been read, and the bus would idle between
// the two. So the batch's end is copied aside and sent from there, which keeps the bus busy while
// the host fetches the next.
#pragma once

#include "core/host_copier.h"
#include "kernels/runtime/stream.h"

struct CUevent_st;

extern "C" {
// Queues the copies from the host to the current GPU. The last `tail_bytes` of the last one go
// through `tail`, which is pinned. Once `released` has passed, no source is read again.
//
// Returns 0, or a cudaError_t, or -1 if a source is not pinned, in which case nothing is queued.
int warpsmith_upload(warpsmith::HostCopier* copier, const warpsmith::HostCopy* copies, size_t count,
                     char* tail, size_t tail_bytes, CUstream_st* stream,
                     CUevent_st* released) noexcept;
}
