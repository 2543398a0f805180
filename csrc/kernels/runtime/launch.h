// The one way in which a kernel is launched: checked, named, and open to `explain`.
#pragma once

#include "core/status.h"
#include "kernels/runtime/stream.h"

namespace warpsmith {

// Grids are one-dimensional, since y and z stop at 65,535.
inline constexpr int64_t kMaxBlocks = 0x7fffffff;

struct LaunchShape {
  int64_t blocks = 0;  // 0 launches nothing
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  bool early = false;
  bool shares_sm = false;

  // For a kernel that begins with ptx::await_previous_grid().
  LaunchShape starting_early() const { return {blocks, threads, shared_bytes, cluster, true}; }
  // The same, with room for the next kernel's block beside each of this one's. The driver would
  // give an SM only the shared memory that this grid needs, and changes that only when it is empty.
  LaunchShape in_chain() const { return {blocks, threads, shared_bytes, cluster, true, true}; }
};

// With WARPSMITH_DEBUG=1 it also waits for the kernel, so that a fault names its cause.
Status launch_untyped(const char* name, const void* kernel, const LaunchShape& shape, Stream stream,
                      void** arguments);

template <class... Parameters>
Status launch_kernel(const char* name, void (*kernel)(Parameters...), const LaunchShape& shape,
                     Stream stream, const Parameters&... arguments) {
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  return launch_untyped(name, reinterpret_cast<const void*>(kernel), shape, stream, pointers);
}

// The block size with the highest occupancy, and as many such blocks as the GPU holds at once.
Status shape_for_occupancy(const char* name, const void* kernel, LaunchShape& shape);

}  // namespace warpsmith
