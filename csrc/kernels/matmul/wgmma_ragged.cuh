// Results for output rows that do not start on 16-byte boundaries, which no tensor map can
// describe.
//
// Each row is staged with the alignment that it has in the output. Its aligned middle then leaves
// as a plain range, and its two ends by ordinary stores. One warp does all this while the other
// consumer multiplies, so with a short K every instruction here counts.
#pragma once

#include "device/ptx/tma.cuh"
#include "device/unaligned.cuh"

namespace warpsmith::matmul {

// A warp's 16 rows of a tile, `Pitch` elements apart in its staging memory.
template <class T, int Pitch>
class RaggedRows {
 public:
  // `corner` is the first of these results in the output, whose rows are `width` long.
  WS_DEVICE RaggedRows(char* staging, T* corner, int width)
      : staging_(reinterpret_cast<T*>(staging)), corner_(corner), width_(width) {}

  // A box of sums, as ptx::wgmma lays them out, from this column on.
  template <int Count>
  WS_DEVICE void stage(const float (&sums)[Count], int column) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      T* line = staged(8 * lower + lane() / 4) + column + lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Count / 4; ++i) {
        const Pack<T, 2> rounded =
            narrow<T>({sums[4 * i + 2 * lower], sums[4 * i + 2 * lower + 1]});
        line[8 * i] = rounded[0];
        line[8 * i + 1] = rounded[1];
      }
    }
  }

  // Two lanes take a row: one its head and its middle, and the other its tail.
  WS_DEVICE void store(int rows, int columns) const {
    ptx::tma_fence_shared_writes();
    __syncwarp();
    const int row = lane() / 2;
    if (row >= rows) return;
    const int head = smaller(-shift_of(row) & (N - 1), columns);
    const int middle = (columns - head) & -N;
    const T* from = staged(row);
    T* to = corner_ + int64_t{row} * width_;
    const bool is_tail = lane() % 2 == 1;
    if (!is_tail && middle > 0) ptx::tma_store_range(to + head, from + head, middle * sizeof(T));

    const int first = is_tail ? head + middle : 0;
    const int count = is_tail ? columns - first : head;
    from += first;
    to += first;
    T edge[N - 1];
#pragma unroll
    for (int i = 0; i < N - 1; ++i) edge[i] = i < count ? from[i] : T();
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      if (i < count) to[i] = edge[i];
    }
  }

 private:
  static constexpr int N = kVectorWidth<T>;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  WS_DEVICE int shift_of(int row) const {
    return (past_boundary<N>(corner_) + row * (width_ & (N - 1))) & (N - 1);
  }
  WS_DEVICE T* staged(int row) const { return staging_ + row * Pitch + shift_of(row); }

  T* staging_;
  T* corner_;
  int width_;
};

}  // namespace warpsmith::matmul
