// The body of steps 2 and 3: a square tile turned in shared memory.
#pragma once

#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

// Warps read rows of the input and write rows of the output, so both sides coalesce. In between, a
// warp reads a column of `turned`, whose elements are `Pitch` words apart.
template <int Side, int Pitch, class T>
WS_DEVICE void turn_in_shared_memory(const Tile<T>& tile) {
  constexpr int kLines = kThreads / Side;
  __shared__ BankWord<T> turned[Side][Pitch];
  const int lane = threadIdx.x % Side;
  const int line = threadIdx.x / Side;

  T loaded[Side / kLines] = {};
#pragma unroll
  for (int i = 0; i < Side / kLines; ++i) {
    if (tile.contains(line + i * kLines, lane)) loaded[i] = tile.input(line + i * kLines, lane);
  }
#pragma unroll
  for (int i = 0; i < Side / kLines; ++i) turned[line + i * kLines][lane] = loaded[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Side / kLines; ++i) {
    const int column = line + i * kLines;
    if (tile.contains(lane, column)) tile.output(lane, column) = turned[lane][column];
  }
}

}  // namespace warpsmith::transpose
