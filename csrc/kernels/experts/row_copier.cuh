// The gather. cp.async takes an address for each vector, so a row that is looked up costs no more
// than any other.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/async_copy.cuh"
#include "kernels/experts/problem.h"

namespace warpsmith::experts {

// As TileCopier, for the rows of a job. They are the tile's rows or, if it is transposed, its K.
//
// Each lane looks up one of its warp's lines, and hands it to those that copy it. If the copier
// `Remembers`, that happens once for the job, which takes a register for each turn.
template <class T, int Rows, int Depth, bool Transposed, int Threads, bool Remembers = false>
class RowCopier {
 public:
  // It copies the columns from `column` to `end`.
  WS_DEVICE RowCopier(const SortedRows& matrix, const GroupJob& job, int column, int end)
      : matrix_(matrix),
        start_(static_cast<const T*>(matrix.data) + column + along()),
        columns_left_(end - column - along()),
        next_(job.first + own_line()),
        rows_left_(job.count - own_line()),
        own_(look_up()),
        upcoming_(Transposed ? look_up() : -1) {
    if constexpr (Remembers) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) sources_[turn] = handed(turn);
    }
  }
  WS_DEVICE RowCopier(const Problem& problem, const GroupJob& job)
      : RowCopier(problem.a, job, 0, job.batch < problem.groups ? problem.k : 0) {}

  template <class Tile>
  WS_DEVICE void copy(Tile& tile, int /*first_row*/, int part, int parts) {
    // With factors of 32 bits, an address is one instruction.
    const auto pitch = static_cast<int>(matrix_.pitch * sizeof(T));
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * parts / kTurns != part) continue;
      const int source = Remembers ? sources_[turn] : handed(turn);
      const T* from = reinterpret_cast<const T*>(reinterpret_cast<const char*>(start_) +
                                                 int64_t{source} * pitch);
      const int line = turn * kLinesAtOnce + threadIdx.x % Threads / kLanesInLine;
#pragma unroll
      for (int first = 0; first < kWidth; first += kLanesInLine * kVectorWidth<T>) {
        ptx::copy_async_zero_filled(
            Transposed ? tile.at(first + along(), line) : tile.at(line, along()), from + first,
            source >= 0 && first < columns_left_ ? kVectorBytes : 0);
      }
    }
    if (part + 1 < parts) return;
    if constexpr (Transposed) {
      own_ = upcoming_;
      upcoming_ = look_up();
    } else {
      start_ += Depth;
      columns_left_ -= Depth;
    }
  }

 private:
  static constexpr int kWidth = Transposed ? Rows : Depth;
  static constexpr int kLanesInLine = smaller(kWidth / kVectorWidth<T>, 8);
  static constexpr int kWarpLines = kWarpSize / kLanesInLine;
  static constexpr int kLinesAtOnce = Threads / kLanesInLine;
  static constexpr int kTurns = (Transposed ? Depth : Rows) / kLinesAtOnce;
  static_assert(kTurns * kWarpLines <= kWarpSize && !(Remembers && Transposed));

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static WS_DEVICE int along() { return threadIdx.x % kLanesInLine * kVectorWidth<T>; }
  static WS_DEVICE int own_line() {
    return lane() / kWarpLines % kTurns * kLinesAtOnce +
           threadIdx.x % Threads / kWarpSize * kWarpLines + lane() % kWarpLines;
  }

  WS_DEVICE int handed(int turn) const {
    return __shfl_sync(0xffffffffU, own_, turn * kWarpLines + lane() / kLanesInLine);
  }

  // For one step after another. It is negative past the job's last row.
  WS_DEVICE int look_up() {
    const int source = rows_left_ > 0 ? matrix_.source_of(next_) : -1;
    next_ += Depth;
    rows_left_ -= Depth;
    return source;
  }

  const SortedRows& matrix_;
  const T* start_;
  int columns_left_;
  int next_;
  int rows_left_;
  int own_;
  int upcoming_;
  int sources_[kTurns];
};

}  // namespace warpsmith::experts
