#pragma once

#include "kernels/runtime/dispatch.cuh"
#include "kernels/transpose/launchers.h"

namespace warpsmith::transpose {

// A block's tile, clipped to its matrix. Rows and columns count from the tile's corner.
template <class T>
class Tile {
 public:
  int rows;
  int columns;
  bool is_first_down;

  WS_DEVICE explicit Tile(const Problem& problem, int64_t index = blockIdx.x) : problem_(problem) {
    // Down first: blocks that run together then write long runs, which matters more than reading
    // them (131 us against 133 on an H200, and 98 against 132 at odd sizes).
    const auto [strip, down] = problem.tiles_down.divide(index);
    const auto [batch, across] = problem.tiles_across.divide(strip);
    const int64_t row = down * problem.tile_rows;
    const int64_t column = across * problem.tile_columns;
    is_first_down = down == 0;
    rows = batch < problem.batches ? smaller<int64_t>(problem.tile_rows, problem.rows - row) : 0;
    columns = smaller<int64_t>(problem.tile_columns, problem.columns - column);
    input_ = static_cast<const T*>(problem.input) + problem.input_batch(batch) +
             row * problem.input_row_stride + column * problem.input_column_stride;
    output_ = static_cast<T*>(problem.output) + problem.output_batch(batch) +
              column * problem.output_column_stride + row;
  }

  WS_DEVICE bool contains(int row, int column) const { return row < rows && column < columns; }
  WS_DEVICE const T& input(int row, int column) const {
    return input_[row * problem_.input_row_stride + column * problem_.input_column_stride];
  }
  WS_DEVICE T& output(int row, int column) const {
    return output_[column * problem_.output_column_stride + row];
  }

 private:
  const Problem& problem_;
  const T* input_;
  T* output_;
};

// Shared memory's banks are 4 bytes wide. Narrower elements get a whole word each there, so that
// one pattern of conflicts, or of none, holds for all of them.
template <class T>
using BankWord = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

}  // namespace warpsmith::transpose
