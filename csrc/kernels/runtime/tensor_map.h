#pragma once

#include <array>

#include "core/status.h"
#include "core/tensor_map.h"

namespace warpsmith {

// Four axes of 16-bit elements, fastest first. That one is contiguous; the address and the other
// strides, which count elements, are multiples of 16 bytes.
struct BoxedTensor {
  const void* data = nullptr;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 3> strides{};
  // One copy moves this much of the first two axes. Its lines, of 16, 32 or 64, are swizzled.
  int box_width = 0;
  int box_lines = 0;
  // A fifth axis, if it has a size.
  int64_t outer_size = 0;
  int64_t outer_stride = 0;
  bool reads_ahead = false;  // L2 fetches 256 bytes of a line at a time, and not 128
};

Status encode_tensor_map(const BoxedTensor& tensor, TensorMap& map);

}  // namespace warpsmith
