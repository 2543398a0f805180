#pragma once

#include "core/portable.h"

namespace warpsmith {

// Shared memory serves a 16-byte access eight lanes at a time, from eight groups of four banks.
inline constexpr int kBankGroups = 8;

// Where the tile's vector number `index` is kept. XOR with a key spreads eight vectors that would
// share a bank group over all of them, and leaves eight neighbours spread, with no padding. The key
// must be the same for each aligned eight.
WS_HOST_DEVICE constexpr int swizzle(int index, int key) {
  return index ^ (key & (kBankGroups - 1));
}

}  // namespace warpsmith
