// Copies a CodeTile's parts with cp.async. Half of the threads take each half of the lines, so that
// a thread reads one weight and finds it once for all the steps.
#pragma once

#include "core/swizzle.h"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/load.cuh"
#include "kernels/quantized/problem.h"

namespace warpsmith::quantized {

template <bool Transposed, int Threads>
class LineCopier {
 public:
  WS_DEVICE LineCopier(const Weights& weights, int tile_start)
      : weights_(weights), tile_start_(tile_start) {
    const HalfTile first =
        Transposed ? HalfTile{0, first_line()} : weights.half_of(tile_start, half());
    const projection::Rows& rows = weights.rows[first.weight];
    values_ = rows.values + first.row * rows.pitch;
    groups_ = reinterpret_cast<const float*>(rows.groups) + first.row * rows.groups_pitch;
    weight_ = first.weight;
    rows_ = rows.count - first.row;
  }

  WS_DEVICE void copy_groups(char* tile, int k) const {
    const int shift = weights_.tile.word_shift;
    const int word = lane() & ((1 << shift) - 1);
    copy_column(tile + weights_.tile.code_bytes() + 4 * word,
                ((Transposed ? tile_start_ : k) >> weights_.group_shift) + word, Transposed ? k : 0,
                shift);
  }

  // Copies one group's word for some of the lines. Each 2^shift lanes take the same lines. The
  // words' rows need not be aligned, which rules TMA out. Missing words arrive as zeros.
  WS_DEVICE void copy_column(char* first_target, int group, int first_row, int shift) const {
    const int64_t pitch = weights_.rows[weight_].groups_pitch;
    const int end = group < weights_.row_groups ? rows_ - first_row : 0;
    const int lines_a_turn = kLanes >> shift;
    int line = lane() >> shift;
    const float* source = groups_ + (first_row + line) * pitch + group;
    char* target = first_target + (first_line() + line) * weights_.word_pitch;
#pragma unroll 1
    for (; line < kLines; line += lines_a_turn) {
      ptx::copy_async_or_zero(reinterpret_cast<float*>(target), source, line < end);
      source += lines_a_turn * pitch;
      target += lines_a_turn * weights_.word_pitch;
    }
  }

  // Asks L2 for the lines' first words, which would otherwise queue behind the codes.
  WS_DEVICE void prefetch_groups(int k, int depth) const {
    constexpr int kSectorWords = 8;
    const int first = k >> weights_.group_shift;
    const int group = first + lane() % 4 * kSectorWords;
    if (group >= smaller(((k + depth - 1) >> weights_.group_shift) + 1, weights_.row_groups))
      return;
    const int64_t pitch = weights_.rows[weight_].groups_pitch;
#pragma unroll 1
    for (int line = lane() / 4; line < smaller(kLines, rows_); line += kLanes / 4)
      ptx::prefetch_to_l2(groups_ + line * pitch + group);
  }

  // For kChunkDepth of K. Past a weight's edge it reads the edge again. Those codes meet zeros, or
  // their sums are dropped.
  template <int Bits>
  WS_DEVICE void copy_codes(char* tile, int k) const {
    constexpr int kLineBytes = code_tile(Bits, kChunkDepth, Transposed).line_bytes;
    constexpr int kVectors = kLineBytes / kVectorBytes;
    const int along = lane() % kVectors * kVectorBytes;
    const char* column = values_ + smaller((Transposed ? tile_start_ : k) / (8 / Bits) + along,
                                           weights_.row_bytes - kVectorBytes);
    const int64_t pitch = weights_.rows[weight_].pitch;
#pragma unroll
    for (int i = 0; i < kLines; i += kLanes / kVectors) {
      const int line = i + lane() / kVectors;
      ptx::copy_async_in_run(
          tile + swizzle_bytes((first_line() + line) * kLineBytes + along, kLineBytes),
          column + smaller((Transposed ? k : 0) + line, rows_ - 1) * pitch);
    }
  }

 private:
  // Of a half.
  static constexpr int kLanes = Threads / 2;
  static constexpr int kLines = (Transposed ? kChunkDepth : kTileOutputs) / 2;

  static WS_DEVICE int half() { return threadIdx.x % Threads / kLanes; }
  static WS_DEVICE int lane() { return threadIdx.x % kLanes; }
  static WS_DEVICE int first_line() { return half() * kLines; }

  const Weights& weights_;
  int tile_start_;
  // From the half's first row on.
  const char* values_;
  const float* groups_;
  int rows_;
  int weight_;
};

}  // namespace warpsmith::quantized
