#pragma once

#include "core/portable.h"

namespace warpsmith {

// The driver's description of a tensor for the tensor memory accelerator (TMA): its shape, the box
// that one copy moves, and how that box lies in shared memory. A kernel takes it as a
// __grid_constant__ argument.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace warpsmith
