#pragma once

#include "core/indexer.h"

namespace warpsmith {

// Runs of `run` adjacent columns, each cut into tiles of `width`.
struct ColumnTiles {
  int64_t run = 1;
  Divisor per_run;
  int width = 0;

  struct Tile {
    int64_t run_start;
    int64_t place;  // within its run
  };

  WS_HOST_DEVICE int64_t count(int64_t columns) const { return columns / run * per_run.value(); }
  WS_HOST_DEVICE Tile operator[](int64_t index) const {
    const QuotientRemainder split = per_run.divide(index);
    return {split.quotient * run, split.remainder * width};
  }
};

}  // namespace warpsmith
