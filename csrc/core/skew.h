// The layout of a tile whose rows start at any alignment. In shared memory each row keeps the
// alignment that it has in global memory, so it still moves as whole vectors, and an element's
// place is still row * pitch + column.
#pragma once

#include "core/portable.h"

namespace warpsmith {

// For rows of `width` elements, `stride` apart, in vectors of `vector` elements. The gap of at
// least one vector keeps two rows from sharing one.
WS_HOST_DEVICE constexpr int skewed_pitch(int width, int64_t stride, int vector) {
  return width + vector + static_cast<int>((stride - width) & (vector - 1));
}

// Enough for any stride and alignment, and a whole number of vectors.
WS_HOST_DEVICE constexpr int skewed_bytes(int rows, int width, int element_bytes) {
  return static_cast<int>(
      round_up(int64_t{rows} * (width * element_bytes + 2 * kVectorBytes), kVectorBytes));
}

}  // namespace warpsmith
