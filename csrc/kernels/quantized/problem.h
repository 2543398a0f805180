// What the kernels know of the weights, and how a tile of them lies in shared memory.
#pragma once

#include "kernels/projection/problem.h"

namespace warpsmith::quantized {

inline constexpr int kTileOutputs = 128;
inline constexpr int kHalfLines = 64;
// The K that is unpacked at a time, for four products.
inline constexpr int kChunkDepth = 64;

// A stage's part of the stored matrix: a line from each of some rows. The codes come
// first, swizzled as TMA does it. Then each line has the word of each group that it touches.
struct CodeTile {
  int lines = 0;
  int line_bytes = 0;
  int word_shift = 0;  // the logarithm of a line's words

  WS_HOST_DEVICE constexpr int code_bytes() const { return lines * line_bytes; }
  WS_HOST_DEVICE constexpr int bytes() const {
    return code_bytes() + larger(4 * lines << word_shift, 1024);
  }
};

// For `depth` of K. Without a group_shift, it has room for the smallest groups.
WS_HOST_DEVICE constexpr CodeTile code_tile(int bits, int depth, bool transposed,
                                            int group_shift = 5) {
  const int span = transposed ? kTileOutputs : depth;
  return {transposed ? depth : kTileOutputs, span * bits / 8,
          larger(log2_of(span) - group_shift, 0)};
}

// Where 64 lines of a tile begin.
struct HalfTile {
  int weight;
  int row;
};

struct Weights {
  projection::Rows rows[projection::kMostWeights];
  // Each weight's results: their number, and where they begin among the tiles' and in the output.
  int widths[projection::kMostWeights] = {};
  int tile_starts[projection::kMostWeights] = {};
  int output_starts[projection::kMostWeights] = {};
  int output_pitch = 0;
  int batch_rows = 0;  // of one matrix, where the rows are those of a stack
  int bits = 0;
  bool is_fp8 = false;
  bool gated = false;
  bool transposed = false;
  int row_bytes = 0;
  int row_groups = 0;
  int group_shift = 0;
  int depth = 0;  // of a step
  CodeTile tile;
  int word_pitch = 0;  // in bytes, from one line's words in shared memory to the next line's
  bool are_settled = false;

  // Of the tile that begins at `tile_start`, a multiple of kTileOutputs.
  WS_HOST_DEVICE HalfTile half_of(int tile_start, int half) const {
    if (gated) return {half, tile_start / 2};
    const int weight = int{tile_start >= tile_starts[1]} + int{tile_start >= tile_starts[2]};
    return {weight, tile_start - tile_starts[weight] + half * kHalfLines};
  }
};

}  // namespace warpsmith::quantized
