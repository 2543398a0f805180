#pragma once

#include "core/indexer.h"

namespace warpsmith {

// Runs of `run` adjacent columns, each cut into tiles of `width`. There are enough of them for a
// kernel that moves a run's tiles back by up to `lead` columns, to align them.
struct ColumnTiles {
  int64_t run = 1;
  Divisor per_run;
  int width = 0;

  ColumnTiles() = default;
  ColumnTiles(int64_t run, int width, int lead)
      : run(run), per_run(ceil_div(run + lead, width)), width(width) {}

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
