// Which tiles of the scores to visit, and what to hide or add in those that are not plain.
#pragma once

#include <type_traits>

#include "device/fragment.cuh"
#include "kernels/attention/problem.h"

namespace warpsmith::attention {

WS_DEVICE float as_bias(uint8_t visible) {
  return visible != 0 ? 0.0F : minus_infinity();
}
template <class T>
WS_DEVICE float as_bias(T bias) {
  return to_float(bias);
}

// One element, for a kernel that does without the summary.
WS_DEVICE float bias_at(const Mask& mask, int sample, int head, int query, int key) {
  const int64_t offset =
      sample * mask.sample + head * mask.head + query * mask.query + key * mask.key;
  return mask.is_additive() ? load_as(mask.dtype, mask.data, offset)
                            : as_bias(static_cast<const uint8_t*>(mask.data)[offset]);
}

struct Tile {
  int column;    // the first. Negative after the last tile.
  bool altered;  // by the mask

  WS_DEVICE explicit operator bool() const { return column >= 0; }
};

// The tiles in which any of a job's rows sees any column. A whole warp walks them together, and
// each lane looks at one of the next 32.
template <int Rows, int Columns, bool RowsAreKeys, bool Masked>
class TileWalk {
 public:
  WS_DEVICE TileWalk(const Problem& problem, const Job& job, int head, int piece_columns = 0)
      : cells_(problem.mask.cells), job_(job), head_(head) {
    const Band band = problem.band(job, RowsAreKeys);
    const int rows = RowsAreKeys ? job.keys.length : job.queries.length;
    end_ = band.end(smaller(job_.row + Rows, rows) - 1);
    base_ = band.begin(job_.row) < end_ ? band.begin(job_.row) / Columns * Columns : end_;
    if (piece_columns > 0) {
      base_ = job.piece * piece_columns;
      end_ = smaller(end_, base_ + piece_columns);
    }
    look();
  }

  WS_DEVICE Tile next() {
    while (shown_ == 0) {
      if (is_done()) return {-1, false};
      base_ += kWarpSize * Columns;
      look();
    }
    const int tile = __ffs(shown_) - 1;
    shown_ &= shown_ - 1;
    return {base_ + tile * Columns, Masked && (altered_ >> tile & 1) != 0};
  }

  // Whether it is known that no tile is left.
  WS_DEVICE bool is_done() const { return shown_ == 0 && base_ + kWarpSize * Columns >= end_; }

 private:
  WS_DEVICE void look() {
    const int column = base_ + lane() * Columns;
    unsigned flags = column < end_ ? kCellShows : 0;
    if (Masked && cells_.flags != nullptr && column < end_) {
      flags = 0;
#pragma unroll
      for (int i = 0; i < Rows; i += kCellSize) {
#pragma unroll
        for (int j = 0; j < Columns; j += kCellSize) {
          flags |=
              cells_
                  .flags[RowsAreKeys ? cells_.index(job_.sample, head_, column + j, job_.row + i)
                                     : cells_.index(job_.sample, head_, job_.row + i, column + j)];
        }
      }
    }
    shown_ = __ballot_sync(kEveryLane, (flags & kCellShows) != 0);
    if (Masked) altered_ = __ballot_sync(kEveryLane, (flags & kCellAlters) != 0);
  }

  const Cells& cells_;
  const Job& job_;  // which costs no registers where it is in shared memory
  int head_;
  int base_;
  int end_;
  uint32_t shown_;
  uint32_t altered_ = 0;
};

// Whether all of `rows` rows from `row` on see all of `columns` from `column` on.
WS_DEVICE bool is_inside(const Band& band, int row, int rows, int column, int columns) {
  return column + columns <= band.end(row) && column >= row + rows - 1 + band.lowest;
}

// `row` is the warp's first. A tile inside the band costs two comparisons.
template <int Count>
WS_DEVICE void hide_outside(float (&scores)[Count], const Band& band, int row, int column) {
  const int first = column + lane_column();
  if (column + 2 * Count > band.end(row)) {
    const int ends[2] = {band.end(row + lane_row(0)) - first, band.end(row + lane_row(1)) - first};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (column_of(i) >= ends[half_of(i)]) scores[i] = minus_infinity();
    }
  }
  if (column < row + kWarpRows - 1 + band.lowest) {
    const int begin = row + lane_row(0) + band.lowest - first;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (column_of(i) - 8 * half_of(i) < begin) scores[i] = minus_infinity();
    }
  }
}

// Where the rows are keys. A key past the end is zeros, but its weight could still be infinite.
template <int Count>
WS_DEVICE void hide_missing_rows(float (&scores)[Count], int rows_left) {
  if (rows_left >= kWarpRows) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (lane_row(half_of(i)) >= rows_left) scores[i] = minus_infinity();
  }
}

// A warp's rows of one matrix of the mask. T is the queries' type, or float for any.
template <class T, bool RowsAreKeys>
struct MaskRows {
  const Problem& problem;
  int sample;
  int head;
  int row;

  // Under an additive mask the scores come out scaled, as Exponents expects.
  template <bool IsBoolean = false, int Count>
  WS_DEVICE void apply(float (&scores)[Count], Tile tile) const {
    const DType dtype = problem.mask.dtype;
    if (IsBoolean || !problem.mask.is_additive()) {
      if (tile.altered) hide(scores, tile.column);
      return;
    }
    scale_rows(scores, {problem.scale, problem.scale});
    if (!tile.altered) return;
    if (dtype == DType::kFloat32) {
      add<float>(scores, tile.column);
    } else if constexpr (sizeof(T) == 2) {
      add<T>(scores, tile.column);
    } else {
      dtype == DType::kFloat16 ? add<Half>(scores, tile.column)
                               : add<BFloat16>(scores, tile.column);
    }
  }

 private:
  template <int Count>
  WS_DEVICE void hide(float (&scores)[Count], int column) const {
    const Cells& cells = problem.mask.cells;
    uint64_t bits[ceil_div(2 * Count, kCellSize)][2];
#pragma unroll
    for (int j = 0; j < 2 * Count; j += kCellSize) {
      const int64_t cell = RowsAreKeys ? cells.index(sample, head, column + j, row)
                                       : cells.index(sample, head, row, column + j);
      const uint64_t* words = cells.bits[RowsAreKeys] + cell * kCellSize + row % kCellSize;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        bits[j / kCellSize][half] = words[lane_row(half)] >> (column % kCellSize + lane_column());
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint64_t word = bits[column_of(i) / kCellSize][half_of(i)];
      const auto part = static_cast<uint32_t>(word >> (column_of(i) & 32));
      if ((part & 1U << column_of(i) % 32) == 0) scores[i] = minus_infinity();
    }
  }

  template <class Bias, int Count>
  WS_DEVICE void add(float (&scores)[Count], int column) const {
    constexpr int kBatch = 16;
    const Mask& mask = problem.mask;
    const int rows = RowsAreKeys ? problem.keys : problem.queries;
    const int left = (RowsAreKeys ? problem.queries : problem.keys) - column;
    const int64_t step = RowsAreKeys ? mask.query : 1;
    const Bias* lines[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lines[half] = static_cast<const Bias*>(mask.data) + sample * mask.sample + head * mask.head +
                    smaller(row + lane_row(half), rows - 1) * (RowsAreKeys ? 1 : mask.query) +
                    (column + lane_column()) * step;
    }
    if (!RowsAreKeys && sizeof(Bias) == sizeof(T) && mask.in_pairs && left >= 2 * Count) {
#pragma unroll
      for (int i = 0; i < Count; i += 2) {
        float pair[2];
        widen(load_pack<2>(lines[half_of(i)] + column_of(i)), pair);
        scores[i] += pair[0];
        scores[i + 1] += pair[1];
      }
      return;
    }
#pragma unroll
    for (int first = 0; first < Count; first += kBatch) {
      // The branch also keeps ptxas from loading every batch at once, and spilling.
      if (2 * first >= left) break;
#pragma unroll
      for (int i = first; i < smaller(first + kBatch, Count); ++i) {
        const Bias* bias = lines[half_of(i)] + column_of(i) * step;
        scores[i] += to_float(column_of(i) < left - lane_column() ? *bias : Bias{});
      }
    }
  }
};

// An additive mask's gradient is that of the scaled scores. `row` is the warp's first.
template <bool RowsAreKeys, int Count>
WS_DEVICE void add_to_mask_gradient(const GradientProblem& problem, const float (&gradients)[Count],
                                    int sample, int head, int row, int column) {
  const Heads& sums = problem.of_mask;
  if (sums.data == nullptr) return;
  const int64_t down = RowsAreKeys ? problem.of_mask_key : sums.token;
  const int64_t across = RowsAreKeys ? sums.token : problem.of_mask_key;
  const int rows_left = (RowsAreKeys ? problem.keys : problem.queries) - row - lane_row(0);
  const int columns_left = (RowsAreKeys ? problem.queries : problem.keys) - column - lane_column();
  float* line = static_cast<float*>(sums.data) + sums.offset(sample, head, 0) +
                (row + lane_row(0)) * down + (column + lane_column()) * across;
#pragma unroll
  for (int first = 0; first < Count; first += 4) {
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      // The branch also keeps ptxas from working out every address at once, and spilling.
      if (column_of(i) >= columns_left) return;
      if (rows_left > 0) atomicAdd(line, gradients[i]);
      if (rows_left > 8) atomicAdd(line + 8 * down, gradients[i + 2]);
      line += i == first ? across : 7 * across;
    }
  }
}

}  // namespace warpsmith::attention
