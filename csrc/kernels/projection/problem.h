// What the streaming kernel knows of a call, and how its blocks and warps share the weights.
#pragma once

#include "core/activation.h"
#include "core/indexer.h"

namespace warpsmith::projection {

inline constexpr int kMostWeights = 3;

// A tile is 8 pairs of the weights' rows. A warp's step takes one line from each.
inline constexpr int kTilePairs = 8;
inline constexpr int kTileRows = 2 * kTilePairs;
inline constexpr int kLineBytes = 128;
// The depth that four lanes share, with eight weights each. No group is shorter.
inline constexpr int kUnitDepth = 32;
// Of the input, in one block: the columns of one mma.
inline constexpr int kMostBlockRows = 8;
inline constexpr int kMostWarps = 8;

// Of a warp's ring. With 8 warps, 80 KiB are on their way to an SM, and two blocks fit on one of
// Hopper's. Turing's copies are plain loads, for which a ring would gain nothing.
WS_HOST_DEVICE constexpr int ring_stages(int capability) {
  return capability < 80 ? 1 : 5;
}

// For plain weights, where several rows of the input would else keep two blocks off an SM.
inline constexpr int kShortRingStages = 4;

struct Format {
  int bits = 16;           // 16 or 32 if the weights are plain, and of the input's dtype
  int64_t group_size = 0;  // a multiple of 8, if quantised
  bool is_fp8 = false;     // with 8 bits
};

WS_HOST_DEVICE constexpr int step_depth(int bits) {
  return 8 * kLineBytes / bits;
}

// Units that are summed before a scale is applied. With 8 bits, runs of two would spill registers.
constexpr int run_units(int bits, int group_shift) {
  if (bits >= 16) return step_depth(bits) / kUnitDepth;
  const int units = (1 << smaller(group_shift, 7)) / kUnitDepth;
  return bits == 8 && units == 2 ? 1 : units;
}

// The lines, and then a word for each run of each row.
WS_HOST_DEVICE constexpr int stage_bytes(int bits, int units) {
  return kTileRows * (kLineBytes + (bits >= 16 ? 0 : 4 * step_depth(bits) / (units * kUnitDepth)));
}

// Where a line's vector goes, so that neighbouring rows of one unit fall in different banks.
WS_HOST_DEVICE constexpr int swizzled(int bits, int row, int vector) {
  return vector ^ row * (smaller(bits, 16) / 4) % 8;
}

// An RMS norm, whose scale is offset + weight.
struct Norm {
  const void* weight = nullptr;  // [K], or null for no norm
  float offset = 0;
  float eps = 0;
};

// What happens to the input before the products: norm(skip + post_norm(input)). Gemma and OLMo
// normalise a block's result before they add it to the residual stream, which is `skip`.
struct Prologue {
  Norm norm;
  Norm post_norm;
  // With a post_norm, both are [rows, K] and contiguous. `sum` receives the new residual stream.
  const void* skip = nullptr;
  void* sum = nullptr;
};

// What happens to the products. They stand side by side or, if gated, the activation of the first
// multiplies the second.
struct Epilogue {
  bool activates = false;
  Activation activation = Activation::kSilu;
  bool gated = false;
  const void* residual = nullptr;  // as the output; added last
  // For a gradient: gets the activation's input, laid out as the output, and after it the other
  // factor. Only plain weights have it.
  void* kept = nullptr;
};

// Products with plain weights, along two axes, whose outputs follow each other. Strides count
// elements.
struct Batches {
  int count = 1;
  Divisor inner;
  int64_t input_strides[2] = {};
  int64_t weight_strides[2] = {};

  WS_HOST_DEVICE int64_t offset(const int64_t (&strides)[2], uint32_t batch) const {
    const auto [outer, within] = inner.divide_as(batch);
    return within * strides[0] + outer * strides[1];
  }
};

// One weight's. Pitches are in bytes and in words.
struct Rows {
  const char* values = nullptr;
  int64_t pitch = 0;
  const uint32_t* groups = nullptr;
  int64_t groups_pitch = 0;
  const void* bias = nullptr;
  int count = 0;
};

struct Place {
  int column;  // among all the weights' rows
  int weight;
  int row;
};

struct Problem {
  const void* input = nullptr;
  int64_t input_pitch = 0;
  bool input_in_vectors = false;
  int rows = 0;
  int depth = 0;
  Batches batches;
  Prologue prologue;

  Rows weights[kMostWeights];
  int columns = 0;
  int bits = 16;
  bool is_fp8 = false;
  int group_shift = 0;
  int row_bytes = 0;
  bool weights_are_settled = false;

  Epilogue epilogue;
  void* output = nullptr;
  int output_pitch = 0;

  // One thread ends with both columns of a pair, which are this far apart: neighbours, or a gate
  // and its factor.
  Divisor span;
  int pairs = 0;
  int steps = 0;         // of a row
  int staged_pitch = 0;  // of the input in shared memory, in elements

  // A block has a slice of the pairs, and some of one batch's rows.
  Divisor slices;
  int slice_pairs = 0;
  int longer_slices = 0;  // the first ones, which have one pair more
  Divisor batch_blocks;
  int block_rows = 0;
  // Warps that share a tile's steps, a power of two from 2 on. They meet after `turns` tiles.
  int splits = 0;
  int turns = 0;
  // From one of a team's tiles to its next, in bytes and in words; 0 if the weights' pitches
  // differ.
  int64_t tile_jump = 0;
  int64_t groups_jump = 0;
  int prefetched_steps = 0;  // that a warp asks L2 for, beyond its ring
  // After this many of a warp's steps, the next kernel's block may start beside this one.
  int admitting_step = 0;

  // A row of the input that exceeds shared memory is cut into segments, with a launch each. Each
  // pair's sums then pass from one to the next through `carried`: [rows][pairs][2].
  float* carried = nullptr;
  bool is_first_segment = true;
  bool is_last_segment = true;

  WS_HOST_DEVICE int input_bytes() const { return bits == 32 ? 4 : 2; }

  // Narrows the problem to `length` of K from `first` on, which is whole steps and whole groups.
  WS_HOST_DEVICE void keep_segment(int first, int length) {
    is_first_segment = first == 0;
    is_last_segment = length >= depth - first;
    const int skipped_bytes = first / 8 * bits;
    input = static_cast<const char*>(input) + int64_t{input_bytes()} * first;
    for (Rows& weight : weights) {
      if (weight.values != nullptr) weight.values += skipped_bytes;
      if (weight.groups != nullptr) weight.groups += first >> group_shift;
    }
    row_bytes = is_last_segment ? row_bytes - skipped_bytes : length / 8 * bits;
    depth = smaller(length, depth - first);
    steps = static_cast<int>(ceil_div(row_bytes, kLineBytes));
    // The rows that are read at once must be in different banks: eight with 4 bits, or else two.
    staged_pitch = steps * step_depth(bits) + (bits == 4 ? kLineBytes / 16 : kLineBytes / 4);
  }

  WS_HOST_DEVICE int first_pair(int slice) const {
    return slice * slice_pairs + smaller(slice, longer_slices);
  }

  // An odd last column has itself for a partner.
  WS_HOST_DEVICE Place place(int pair, int half) const {
    const auto [run, within] = span.divide_as<uint32_t>(pair);
    const auto distance = static_cast<uint32_t>(span.value());
    const int column = smaller(static_cast<int>((2 * run + half) * distance + within), columns - 1);
    const int past_first = column - weights[0].count;
    if (past_first < 0) return {column, 0, column};
    if (past_first < weights[1].count) return {column, 1, past_first};
    return {column, 2, past_first - weights[1].count};
  }

  // From this pair up to the one returned, the rows are evenly spaced in memory.
  WS_HOST_DEVICE int end_of_run(int pair) const {
    if (tile_jump == 0) return 0;
    if (epilogue.gated) return pairs;
    const int second_end = weights[0].count + weights[1].count;
    return (2 * pair < weights[0].count ? weights[0].count
            : 2 * pair < second_end     ? second_end
                                        : columns) /
           2;
  }

  // Of staged_pitch. A post_norm also needs the skip's rows, and its weight.
  WS_HOST_DEVICE int staged_rows(int input_rows) const {
    return prologue.post_norm.weight == nullptr ? input_rows : 2 * input_rows + 1;
  }
};

}  // namespace warpsmith::projection
