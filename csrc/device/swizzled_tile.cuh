// Tiles of 16-bit elements as TMA writes them and wgmma reads them: lines of 128 bytes, swizzled,
// from an address that is a multiple of 1024.
//
// Where K is contiguous, a line is 64 of K in one row. Where the tile is transposed, a line is 64
// rows at one K. Each further 64 begin after all the `Lines` of the last.
#pragma once

#include "core/swizzle.h"
#include "device/ptx/address.cuh"

namespace warpsmith {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;

template <bool Transposed, int Lines = 64>
class TileDescriptor {
 public:
  WS_DEVICE explicit TileDescriptor(const void* tile)
      : start_(in_units(ptx::shared_address(tile) & kOffsetMask)) {}

  // To a tile that begins this many lines further on, a multiple of 8.
  WS_DEVICE void move(int lines) { start_ += lines * in_units(kSwizzledLineBytes); }

  // The operand of one wgmma: from `row`, a multiple of 64, and from `k`, a multiple of 16.
  WS_DEVICE uint64_t at(int row, int k) const {
    const int line = Transposed ? (Lines == 64 ? row : row / 64 * Lines) + k : k / 64 * Lines + row;
    const int offset = line * kSwizzledLineBytes + (Transposed ? 0 : k % 64 * 2);
    constexpr uint32_t kToNextRows = in_units(Lines * kSwizzledLineBytes) << 16;
    constexpr uint32_t kToNextLines = in_units(8 * kSwizzledLineBytes);
    constexpr uint32_t kSwizzle128 = 1U << 30;
    return uint64_t{kSwizzle128 | kToNextLines} << 32 | (start_ + in_units(offset) + kToNextRows);
  }

 private:
  // In a cluster, the higher bits of an address name the block.
  static constexpr uint32_t kOffsetMask = 0x3ffff;
  static WS_HOST_DEVICE constexpr uint32_t in_units(uint32_t bytes) { return bytes / kVectorBytes; }

  uint32_t start_;
};

}  // namespace warpsmith
