#pragma once

#include "core/indexer.h"
#include "core/skew.h"

namespace warpsmith {

// Runs of `run` adjacent columns, each cut into tiles of at most `width`. A block stages `chunk`
// rows of its tile at a time.
struct ColumnTiles {
  int64_t run = 1;
  Divisor per_run;
  int width = 0;
  int chunk = 0;

  struct Columns {
    int64_t first;
    int count;
  };

  WS_HOST_DEVICE int64_t count(int64_t columns) const { return columns / run * per_run.value(); }
  WS_HOST_DEVICE Columns columns_of(int64_t tile) const {
    const QuotientRemainder split = per_run.divide(tile);
    const int64_t place = split.remainder * width;
    return {split.quotient * run + place, static_cast<int>(smaller<int64_t>(width, run - place))};
  }
  WS_HOST_DEVICE int buffer_bytes(int element_bytes) const {
    return skewed_bytes(chunk, width, element_bytes);
  }
};

}  // namespace warpsmith
