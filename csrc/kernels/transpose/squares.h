#pragma once

#include "core/swizzle.h"

namespace warpsmith::transpose {

// The swizzled kernel's tile: squares of N x N elements, one a thread, 2^down_bits of them down and
// 2^across_bits across. Shared memory holds it turned, column after column, as vectors.
template <int N>
struct Squares {
  int down_bits;
  int across_bits;

  WS_HOST_DEVICE int across_of(int thread) const { return thread & ((1 << across_bits) - 1); }
  WS_HOST_DEVICE int down_of(int thread) const { return thread >> across_bits; }
  WS_HOST_DEVICE int vector_index(int column, int down) const {
    return (column << down_bits) + down;
  }

  // Eight neighbouring lanes write squares that lie side by side, so the key is the square's place
  // across. In a tile under eight squares wide they differ in `down` too, which has the low bits.
  WS_HOST_DEVICE int place(int index) const {
    constexpr int kSquareBits = N == 16 ? 4 : N == 8 ? 3 : N == 4 ? 2 : 1;
    const int key = index >> larger(3, down_bits + kSquareBits);
    return swizzle(index, key << larger(0, 3 - across_bits));
  }
};

}  // namespace warpsmith::transpose
