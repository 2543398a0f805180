#pragma once

#include "core/indexer.h"

namespace warpsmith {

// The columns of one thread: `first`, `first + gap`, and so on.
struct ColumnSet {
  int64_t first;
  int64_t gap;
};

// Four columns a thread where vectors do not fit. Each run of evenly spaced columns is cut into
// quarters and a thread takes the same place in all four, so a warp's accesses still coalesce. The
// up to three columns left over get a thread each, with a gap of 0: it does the same work four
// times, which spares every other thread a check.
class Quarters {
 public:
  static constexpr int kColumns = 4;

  Quarters() = default;
#ifndef __CUDACC_RTC__
  explicit Quarters(int64_t run) : run_(run), threads_(run / kColumns + run % kColumns) {}
#endif

  WS_HOST_DEVICE int64_t threads_per_run() const { return threads_.value(); }
  WS_HOST_DEVICE int64_t threads_for(int64_t columns) const {
    return columns / run_ * threads_per_run();
  }

  WS_HOST_DEVICE ColumnSet of_thread(int64_t thread) const {
    const QuotientRemainder split = threads_.divide(thread);
    const int64_t quarter = static_cast<uint64_t>(run_) / kColumns;
    const int64_t place = split.quotient * run_ + split.remainder;
    if (split.remainder < quarter) return {place, quarter};
    return {place + (kColumns - 1) * quarter, 0};
  }

 private:
  int64_t run_ = 1;
  Divisor threads_;
};

}  // namespace warpsmith
