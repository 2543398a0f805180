#pragma once

#include "kernels/reduction/reduction.h"

namespace warpsmith::reduction {

inline constexpr int kLadderThreads = 256;
inline constexpr int kShuffleElementsPerThread = 8;
inline constexpr int kMaxThreads = 512;
inline constexpr int kRowThreads = 256;
inline constexpr int kShortRowsPerTeam = 4;
inline constexpr int kShortColumnThreads = 128;
inline constexpr int kShortColumnsPerThread = 8;
inline constexpr int kShortColumnAlignment = 64;  // of a tile in the output, in elements

// The size of one partial result.
constexpr int state_bytes(Function function) {
  return function == Function::kArgMax ? 16 : function == Function::kMaxAndTies ? 8 : 4;
}

// The first three steps combine in one 64-bit cell a row, between these two launches.
Status launch_clear_cells(const Pass& pass, void* cells, Stream stream);
Status launch_read_cells(const Pass& pass, void* cells, Stream stream);
Status launch_atomic(const Pass& pass, void* cells, Stream stream);
Status launch_tree(const Pass& pass, void* cells, Stream stream);
Status launch_shuffle(const Pass& pass, void* cells, Stream stream);

Status launch_rows(const Pass& pass, void* partials, Stream stream);
Status launch_short_rows(const Pass& pass, Stream stream);
Status launch_columns(const Pass& pass, void* partials, Stream stream);
Status launch_short_columns(const Pass& pass, Stream stream);
Status launch_staged(const Pass& pass, Stream stream);
Status launch_merge_pieces(const Pass& pass, void* partials, Stream stream);

}  // namespace warpsmith::reduction
