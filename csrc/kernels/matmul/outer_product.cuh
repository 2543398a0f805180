// The arithmetic of steps 4 and 5: a thread's results are runs of four rows by runs of four
// columns, so that it reads its operands from shared memory four at a time.
#pragma once

#include "kernels/matmul/epilogue.cuh"

namespace warpsmith::matmul {

// For a tile of `Rows` x `Columns`, with 8 x `Width` results a thread.
template <int Rows, int Columns, int Width>
class OuterProducts {
 public:
  static constexpr int kThreads = Rows / 8 * Columns / Width;

  // `a` and `b` are all the tile's rows, and all its columns, at one K.
  WS_DEVICE void add(const float* a, const float* b) {
    Pack<float> left[2];
    Pack<float> right[Width / 4];
#pragma unroll
    for (int i = 0; i < 8; i += 4) left[i / 4] = load_pack<4>(a + row(i));
#pragma unroll
    for (int j = 0; j < Width; j += 4) right[j / 4] = load_pack<4>(b + column(j));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < Width; ++j) sums_[i][j] += left[i / 4][i % 4] * right[j / 4][j % 4];
    }
  }

  template <class T>
  WS_DEVICE void finish(const Problem& problem, const Job& job) const {
    using Accumulators = AccumulatorTile<Rows, Columns>;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < Width; ++j) Accumulators::at(row(i), column(j)) = sums_[i][j];
    }
    Accumulators::template finish<T>(problem, job);
  }

 private:
  static constexpr int kAcross = Columns / Width;

  static WS_DEVICE int row(int i) { return i / 4 * Rows / 2 + threadIdx.x / kAcross * 4 + i % 4; }
  static WS_DEVICE int column(int j) {
    return (j / 4 * kAcross + threadIdx.x % kAcross) * 4 + j % 4;
  }

  float sums_[8][Width] = {};
};

}  // namespace warpsmith::matmul
