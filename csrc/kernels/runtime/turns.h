#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "kernels/runtime/cuda_status.h"
#include "kernels/runtime/stream.h"

namespace warpsmith {

// Orders the work that uses something of which each GPU has only one, whatever streams or graphs it
// is in. The host never waits for the GPU.
class Turns {
 public:
  // What `enqueue` puts on the stream runs after every earlier turn on the current GPU has ended.
  Status take(const char* name, Stream stream, const std::function<Status()>& enqueue);

 private:
  struct Last {
    cudaEvent_t ended = nullptr;
    unsigned long long capture = 0;  // NOLINT(google-runtime-int): CUDA's type
    cudaStream_t stream = nullptr;
  };

  std::mutex mutex_;
  std::map<int, Last> last_;
};

}  // namespace warpsmith
