// Block scope: a tile with rows of any alignment, moved between global and shared memory in whole
// vectors. core/skew.h has the layout.
#pragma once

#include "core/peel.h"
#include "core/skew.h"
#include "device/ptx/async_copy.cuh"
#include "device/unaligned.cuh"

namespace warpsmith {

template <class T>
class SkewedTile {
 public:
  static constexpr int N = kVectorWidth<T>;

  SkewedTile() = default;

  // The place in `buffer`, of skewed_bytes(), for the tile whose corner is at `global`.
  WS_DEVICE SkewedTile(void* buffer, const T* global, int64_t stride, int rows, int width)
      : corner_(static_cast<T*>(buffer) + past_boundary(global)),
        pitch_(skewed_pitch(width, stride, N)),
        rows_(rows),
        width_(width) {}

  WS_DEVICE int pitch() const { return pitch_; }
  WS_DEVICE T& at(int row, int column) const { return corner_[row * pitch_ + column]; }

  // Starts the copy; finish_staging() completes it. A row's first and last vectors bring a few of
  // its neighbours along, which is far cheaper than loading its edges one by one.
  WS_DEVICE void read(const T* global, int64_t stride, const Extent<T>& extent) const {
    for_each_slot((width_ + 2 * N - 2) / N, [&](int row, int vector) {
      const T* start = global + row * stride;
      const int column = vector * N - past_boundary(start);
      if (column >= width_) return;
      auto* to = reinterpret_cast<Pack<T>*>(&at(row, column));
      if (extent.holds(start + column, N)) {
        ptx::copy_async(to, reinterpret_cast<const Pack<T>*>(start + column));
      } else {
        *to = extent.clipped(start + column);
      }
    });
  }

  // A barrier must follow the writes to the tile first.
  WS_DEVICE void write(T* global, int64_t stride) const {
    for_each_slot(larger(1, width_ / N), [&](int row, int vector) {
      T* start = global + row * stride;
      const int column = vector * N + (-past_boundary(start) & (N - 1));
      if (column + N <= width_) store_pack(start + column, load_pack<N>(&at(row, column)));
    });
    for_each_slot(2 * N, [&](int row, int edge) {
      T* start = global + row * stride;
      const Peel<N> peel(start, width_);
      const int column = peel.edge_position(edge);
      if (edge < peel.edges) start[column] = at(row, column);
    });
  }

 private:
  // Deals `slots` for each row out to the block's threads, and calls visit(row, slot).
  template <class Visit>
  WS_DEVICE void for_each_slot(unsigned slots, Visit visit) const {
    const int rows_a_round = blockDim.x / slots;
    const int slots_a_round = blockDim.x % slots;
    int slot = threadIdx.x % slots;
#pragma unroll 1
    for (int row = threadIdx.x / slots; row < rows_;) {
      visit(row, slot);
      slot += slots_a_round;
      const bool wraps = slot >= slots;
      slot -= wraps ? slots : 0;
      row += rows_a_round + wraps;
    }
  }

  T* corner_;
  int pitch_;
  int rows_;
  int width_;
};

}  // namespace warpsmith
