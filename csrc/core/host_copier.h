// Copies between pageable and pinned memory on a team of threads. One core moves a tenth of what
// the bus can.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "core/portable.h"

namespace warpsmith {

struct HostCopy {
  char* to;
  const char* from;
  size_t bytes;
};

class HostCopier {
 public:
  // They include the caller's. The others start at the first copy, and end with the copier.
  explicit HostCopier(int threads) : threads_(threads) {}
  HostCopier(const HostCopier&) = delete;
  HostCopier& operator=(const HostCopier&) = delete;
  ~HostCopier();

  // Returns when all are done. Calls from several threads take turns.
  void copy(const HostCopy* copies, size_t count);

 private:
  void start_helpers();
  void help();
  void copy_unclaimed_pieces();

  int threads_;
  std::vector<std::thread> helpers_;
  std::mutex turn_;
  std::vector<HostCopy> pieces_;
  std::atomic<size_t> unclaimed_{0};
  std::atomic<size_t> unfinished_{0};
  std::atomic<bool> is_closing_{false};
  std::mutex sleeping_;
  std::condition_variable wake_;
};

}  // namespace warpsmith

// For Python's ctypes, so that staging needs no binding. A failure to allocate gives null or false.
extern "C" {
WS_API warpsmith::HostCopier* warpsmith_open_copier(int threads) noexcept;
WS_API bool warpsmith_copy(warpsmith::HostCopier* copier, const warpsmith::HostCopy* copies,
                           size_t count) noexcept;
WS_API void warpsmith_close_copier(warpsmith::HostCopier* copier) noexcept;
}
