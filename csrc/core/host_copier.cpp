#include "core/host_copier.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <system_error>

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace warpsmith {
namespace {

constexpr size_t kPieceBytes = size_t{128} << 10;
constexpr size_t kLineBytes = 64;
// Waking a thread takes about as long as its share of a batch, so it first looks out for the next.
constexpr std::chrono::microseconds kWakefulness{500};

// Stores that pass the caches need no read of the target, and leave it where the GPU fetches it.
void copy_past_the_caches(HostCopy piece) {
  size_t done = 0;
#if defined(__SSE2__) || defined(_M_X64)
  done = std::min(piece.bytes, -reinterpret_cast<uintptr_t>(piece.to) % kLineBytes);
  std::memcpy(piece.to, piece.from, done);
  for (; done + kLineBytes <= piece.bytes; done += kLineBytes) {
    const auto* from = reinterpret_cast<const __m128i*>(piece.from + done);
    auto* to = reinterpret_cast<__m128i*>(piece.to + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  _mm_sfence();
#endif
  std::memcpy(piece.to + done, piece.from + done, piece.bytes - done);
}

void spin() {
#if defined(__SSE2__) || defined(_M_X64)
  _mm_pause();
#else
  std::this_thread::yield();
#endif
}

}  // namespace

HostCopier::~HostCopier() {
  {
    const std::lock_guard lock(sleeping_);
    is_closing_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void HostCopier::copy(const HostCopy* copies, size_t count) {
  const std::lock_guard turn(turn_);
  pieces_.clear();
  for (const HostCopy* each = copies; each != copies + count; ++each) {
    for (size_t at = 0; at < each->bytes; at += kPieceBytes)
      pieces_.push_back({each->to + at, each->from + at, std::min(kPieceBytes, each->bytes - at)});
  }
  helpers_.reserve(threads_);
  unfinished_ = pieces_.size();
  {
    const std::lock_guard lock(sleeping_);
    unclaimed_ = pieces_.size();
  }
  wake_.notify_all();
  start_helpers();
  copy_unclaimed_pieces();
  while (unfinished_ > 0) spin();
}

void HostCopier::start_helpers() {
  try {
    while (static_cast<int>(helpers_.size()) + 1 < threads_ && unclaimed_ > 0)
      helpers_.emplace_back(&HostCopier::help, this);
  } catch (const std::system_error&) {
    threads_ = static_cast<int>(helpers_.size()) + 1;  // all that the system allows
  }
}

void HostCopier::help() {
  const auto is_wanted = [this] { return unclaimed_ > 0 || is_closing_; };
  while (!is_closing_) {
    copy_unclaimed_pieces();
    const auto bedtime = std::chrono::steady_clock::now() + kWakefulness;
    while (!is_wanted() && std::chrono::steady_clock::now() < bedtime) spin();
    if (is_wanted()) continue;
    std::unique_lock lock(sleeping_);
    wake_.wait(lock, is_wanted);
  }
}

// A piece is looked at only once it is claimed, and copy() cannot return before it is finished.
void HostCopier::copy_unclaimed_pieces() {
  for (size_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    copy_past_the_caches(pieces_[pieces_.size() - left]);
    --unfinished_;
    left = unclaimed_;
  }
}

}  // namespace warpsmith

warpsmith::HostCopier* warpsmith_open_copier(int threads) noexcept {
  return new (std::nothrow) warpsmith::HostCopier(std::max(threads, 1));
}

bool warpsmith_copy(warpsmith::HostCopier* copier, const warpsmith::HostCopy* copies,
                    size_t count) noexcept {
  try {
    copier->copy(copies, count);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void warpsmith_close_copier(warpsmith::HostCopier* copier) noexcept {
  delete copier;
}
