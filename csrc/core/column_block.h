#pragma once

#include "core/portable.h"

namespace warpsmith {

// How a block covers a reduction down columns: `across` neighbouring threads take neighbouring
// columns, `down` such lines share those columns' rows, and the block holds `groups` such sets.
struct ColumnBlock {
  int across = 1;
  int down = 1;
  int groups = 1;
  // Fixed-point reciprocals, exact for a block's thread numbers. A division is 20 instructions.
  static constexpr int kFractionBits = 20;
  int inverse_across = 1 << kFractionBits;
  int inverse_down = 1 << kFractionBits;

  static WS_HOST_DEVICE constexpr ColumnBlock of(int across, int down, int groups = 1) {
    return {across, down, groups, static_cast<int>(ceil_div(1 << kFractionBits, across)),
            static_cast<int>(ceil_div(1 << kFractionBits, down))};
  }

  WS_HOST_DEVICE int threads() const { return across * down * groups; }
  WS_HOST_DEVICE int columns() const { return across * groups; }
  WS_HOST_DEVICE int column_of(int thread) const {
    const int strip = thread * inverse_across >> kFractionBits;
    return (strip * inverse_down >> kFractionBits) * across + thread - strip * across;
  }
  WS_HOST_DEVICE int line_of(int thread) const {
    const int strip = thread * inverse_across >> kFractionBits;
    return strip - (strip * inverse_down >> kFractionBits) * down;
  }
};

// A block of at most `threads` threads for `rows` rows of `adjacent` neighbouring columns. It is at
// least `min_across` wide where there are that many, and aims for `rows_per_thread` rows a thread.
WS_HOST_DEVICE constexpr ColumnBlock column_block(int threads, int64_t adjacent, int64_t rows,
                                                  int min_across, int rows_per_thread) {
  const int64_t wanted_down = ceil_power_of_two(ceil_div(rows, rows_per_thread));
  const int64_t widest = larger<int64_t>(min_across, threads / wanted_down);
  const auto across = static_cast<int>(larger<int64_t>(1, smaller(adjacent, widest)));
  const auto down = static_cast<int>(smaller<int64_t>(wanted_down, threads / across));
  return ColumnBlock::of(across, down, threads / (across * down));
}

}  // namespace warpsmith
