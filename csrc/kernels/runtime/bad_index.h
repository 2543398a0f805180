// How a kernel reports a bad index to the host, with no wait and no harm to the context.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "core/status.h"

namespace warpsmith {

// In host memory that every GPU can write. Of several reports, any one remains.
struct BadIndex {
  volatile int64_t index;
  volatile int is_reported;
};

// The process's one, made at first use.
WS_API Status bad_index_report(BadIndex*& report);

// Whether a kernel has reported an index since the last call.
WS_API bool take_bad_index(int64_t& index);

}  // namespace warpsmith
