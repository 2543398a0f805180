// Warp scope: 16 rows of a matrix, in registers as mma and wgmma leave them. Of each 8 columns,
// lane l has four elements: columns 2 (l % 4) and the next, in row l / 4 and then in the row 8
// below.
#pragma once

#include "device/pack.cuh"
#include "device/warp.cuh"

namespace warpsmith {

inline constexpr uint32_t kEveryLane = 0xffffffffU;
inline constexpr int kLanesInRow = 4;

WS_DEVICE int lane() {
  return threadIdx.x % kWarpSize;
}

// Which of the lane's two rows element i is in, and how far from the lane's first column.
WS_DEVICE constexpr int half_of(int i) {
  return i / 2 % 2;
}
WS_DEVICE constexpr int column_of(int i) {
  return i / 4 * 8 + i % 2;
}

WS_DEVICE int lane_row(int half) {
  return lane() / kLanesInRow + 8 * half;
}
WS_DEVICE int lane_column() {
  return lane() % kLanesInRow * 2;
}

// Rounds to T. Each 16 columns are then the left operand of a product, with no exchange of lanes.
template <class T, int Count>
WS_DEVICE void round_to_operands(const float (&fragment)[Count], uint32_t (&words)[Count / 8][4]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const float pair[2] = {fragment[2 * i], fragment[2 * i + 1]};
    words[i / 4][i % 4] = narrow<T>(pair).words[0];
  }
}

template <int Count>
WS_DEVICE void scale_rows(float (&fragment)[Count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fragment[i] *= factors[half_of(i)];
}

}  // namespace warpsmith
