#pragma once

#include "core/portable.h"

namespace warpsmith {

// The length, a multiple of `granule`, that cuts a row into about `wanted` pieces. None is so long
// that a position within it needs more than 32 bits.
constexpr int64_t piece_length_for(int64_t length, int64_t wanted, int64_t granule) {
  constexpr int64_t kLongest = int64_t{1} << 30;
  return round_up(ceil_div(length, larger(wanted, ceil_div(length, kLongest))), granule);
}

}  // namespace warpsmith
