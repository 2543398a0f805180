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

inline constexpr int kSwizzledLineBytes = kBankGroups * kVectorBytes;

// The same as TMA does it, for a byte of a box whose rows are `row_bytes` long: 32, 64 or 128.
WS_HOST_DEVICE constexpr int swizzle_bytes(int offset, int row_bytes) {
  return offset ^ (offset / kBankGroups & (row_bytes - kVectorBytes));
}

}  // namespace warpsmith
