// The gather. cp.async takes an address for each vector, so a row that is looked up costs no more
// than any other.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/async_copy.cuh"
#include "kernels/experts/problem.h"

namespace warpsmith::experts {

// As TileCopier, for the rows of a job. They are the tile's rows or, if it is transposed, its K.
template <class T, int Rows, int Depth, bool Transposed, int Threads>
class RowCopier {
 public:
  // It copies the columns from `column` to `end`.
  WS_DEVICE RowCopier(const SortedRows& matrix, const GroupJob& job, int column, int end)
      : matrix_(matrix), column_(column + along()), end_(end), next_(job.first), left_(job.count) {
    find_sources();
  }
  WS_DEVICE RowCopier(const Problem& problem, const GroupJob& job)
      : RowCopier(problem.a, job, 0, job.batch < problem.groups ? problem.k : 0) {}

  template <class Tile>
  WS_DEVICE void copy(Tile& tile, int /*first_row*/, int part, int parts) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (i * parts / kTurns != part) continue;
      const int source =
          __shfl_sync(0xffffffffU, source_, i * kWarpLines + lane() / kVectorsInLine);
      const int line = line_of(i, lane() / kVectorsInLine);
      ptx::copy_async_zero_filled(
          Transposed ? tile.at(along(), line) : tile.at(line, along()),
          static_cast<const T*>(matrix_.data) + larger(source, 0) * matrix_.pitch + column_,
          source >= 0 && column_ < end_ ? kVectorBytes : 0);
    }
    if (part + 1 < parts) return;
    if constexpr (Transposed) {
      next_ += Depth;
      left_ -= Depth;
      find_sources();
    } else {
      column_ += Depth;
    }
  }

 private:
  static constexpr int kVectorsInLine = (Transposed ? Rows : Depth) / kVectorWidth<T>;
  static constexpr int kWarpLines = kWarpSize / kVectorsInLine;
  static constexpr int kLinesAtOnce = Threads / kVectorsInLine;
  static constexpr int kTurns = (Transposed ? Depth : Rows) / kLinesAtOnce;
  static_assert(kTurns * kWarpLines <= kWarpSize);

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static WS_DEVICE int along() { return threadIdx.x % kVectorsInLine * kVectorWidth<T>; }
  static WS_DEVICE int line_of(int turn, int in_warp) {
    return turn * kLinesAtOnce + threadIdx.x % Threads / kWarpSize * kWarpLines + in_warp;
  }

  // Each lane looks up one of its warp's lines, which spares the others a register for it.
  WS_DEVICE void find_sources() {
    const int line = line_of(lane() / kWarpLines % kTurns, lane() % kWarpLines);
    source_ = line < left_ ? matrix_.source_of(next_ + line) : -1;
  }

  const SortedRows& matrix_;
  int column_;
  int end_;
  int next_;
  int left_;
  int source_;
};

}  // namespace warpsmith::experts
