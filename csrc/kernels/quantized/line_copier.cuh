// Copies a CodeTile's parts with cp.async. Half of the threads take each half of the lines, so that
// a thread reads one weight and finds it once for all the steps.
#pragma once

#include "core/swizzle.h"
#include "device/ptx/async_copy.cuh"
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

  // The words' rows need not be aligned, which rules TMA out. Missing words arrive as zeros.
  WS_DEVICE void copy_groups(char* tile, int k) const {
    const int shift = weights_.tile.word_shift;
    const int group =
        ((Transposed ? tile_start_ : k) >> weights_.group_shift) + (lane() & ((1 << shift) - 1));
    const int64_t pitch = weights_.rows[weight_].groups_pitch;
    const int rows = group < weights_.row_groups ? rows_ : 0;
    auto* target =
        reinterpret_cast<float*>(tile + weights_.tile.code_bytes()) + (first_line() << shift);
    const int rows_a_turn = kLanes >> shift;
    int row = (Transposed ? k : 0) + (lane() >> shift);
    const float* source = groups_ + row * pitch + group;
#pragma unroll 1
    for (int i = lane(); i < kLines << shift; i += kLanes) {
      ptx::copy_async_or_zero(target + i, source, row < rows);
      row += rows_a_turn;
      source += rows_a_turn * pitch;
    }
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
