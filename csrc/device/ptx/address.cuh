#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// Instructions on shared memory take a 32-bit offset into it, not a pointer.
WS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace warpsmith::ptx
