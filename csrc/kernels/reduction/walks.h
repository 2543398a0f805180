// What the two files of the selection share.
#pragma once

#include "core/pieces.h"
#include "core/walk.h"
#include "kernels/reduction/launchers.h"

namespace warpsmith::reduction {

struct Walks {
  Walk along_row;
  Walk row_starts;
  Walk destinations;
};

// Cuts rows into pieces of a multiple of `granule` elements until there are `wanted` of them.
inline void cut_rows(Pass& pass, int64_t wanted, int64_t granule) {
  Problem& problem = pass.problem;
  const int64_t length = larger<int64_t>(problem.length, 1);
  problem.piece_length = piece_length_for(length, wanted, granule);
  problem.pieces = Divisor(ceil_div(length, problem.piece_length));
  if (problem.pieces.value() > 1) {
    pass.partial_bytes = problem.pieces.value() * problem.rows * state_bytes(pass.function);
  }
}

WS_API void plan_columns(Pass& pass, const Walks& walks, const DeviceFacts& facts);

}  // namespace warpsmith::reduction
