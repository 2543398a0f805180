// Block scope: a tile in shared memory whose rows keep their alignment in global memory, as
// core/skew.h lays it out.
#pragma once

#include "core/skew.h"
#include "device/ptx/async_copy.cuh"
#include "device/unaligned.cuh"

namespace warpsmith {

template <class T>
class SkewedTile {
 public:
  static constexpr int N = kVectorWidth<T>;

  // The place in `buffer`, of skewed_bytes(), for the tile whose corner is at `global`.
  WS_DEVICE SkewedTile(void* buffer, const T* global, int64_t stride, int rows, int width)
      : corner_(static_cast<T*>(buffer) + past_boundary<N>(global)),
        pitch_(skewed_pitch(width, stride, N)),
        rows_(rows),
        width_(width) {}

  WS_DEVICE int pitch() const { return pitch_; }
  WS_DEVICE T& at(int row, int column) const { return corner_[row * pitch_ + column]; }

  // Starts the copy; finish_staging() completes it. A row's first and last vectors bring a few of
  // its neighbours along, which is far cheaper than loading its edges one by one. The block has
  // a thread for each vector of a row, or more.
  WS_DEVICE void read(const T* global, int64_t stride, const Extent<T>& extent) const {
    const unsigned slots = (width_ + 2 * N - 2) / N;
    const int rows_a_round = blockDim.x / slots;
    const int slot = threadIdx.x % slots;
    if (threadIdx.x >= rows_a_round * slots) return;
    for (int row = threadIdx.x / slots; row < rows_; row += rows_a_round) {
      const T* start = global + row * stride;
      const int column = slot * N - past_boundary<N>(start);
      if (column >= width_) continue;
      auto* to = reinterpret_cast<Pack<T>*>(&at(row, column));
      if (extent.holds(start + column, N)) {
        ptx::copy_async(to, reinterpret_cast<const Pack<T>*>(start + column));
      } else {
        *to = extent.template clipped<N>(start + column);
      }
    }
  }

 private:
  T* corner_;
  int pitch_;
  int rows_;
  int width_;
};

}  // namespace warpsmith
