// The scales that one thread needs for its part of an fp8 tile, a step of 128 at a time.
#pragma once

#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// With a scale for each row of b, that applies to the finished sums. `column` is within a half.
WS_DEVICE const float* scale_of_column(const Problem& problem, const Job& job, int half,
                                       int column) {
  const int row = smaller(job.column + half * problem.half_gap() + column, problem.n - 1);
  return problem.scales.b[half].at(row, 0);
}

// The thread has two rows, 8 apart, in each of `Blocks` blocks that are `BlockRows` apart. Each
// half of the tile has 64 columns, and so lies in one block of b. The four lanes that have the same
// rows share the loads, which run a step ahead.
template <int Blocks, int BlockRows>
class TileScales {
 public:
  WS_DEVICE TileScales(const Problem& problem, const Job& job, int tile_row)
      : scales_(problem.scales) {
    const int step = scales_.by_block ? job.first_step : 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int own = 4 * i + threadIdx.x % 4;
      const int row = job.row + tile_row + own / 2 * BlockRows + own % 2 * 8;
      of_a_[i] = scales_.a.at(smaller(row, problem.m - 1), step);
      next_a_[i] = *of_a_[i];
    }
    const int half = threadIdx.x % 2;
    of_b_ = scale_of_column(problem, job, half, 0) + step * scales_.b[0].step_stride;
    next_b_ = scales_.by_block ? *of_b_ : 1.0F;
  }

  // A whole warp calls it. Nothing reads the loaded registers again before the next call, so
  // nothing waits for the loads.
  WS_DEVICE void begin_step(bool has_more) {
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) rows_[i] = __shfl_sync(0xffffffffU, next_a_[i / 4], i, 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) halves_[i] = __shfl_sync(0xffffffffU, next_b_, i, 4);
    if (!has_more || !scales_.by_block) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) next_a_[i] = *(of_a_[i] += scales_.a.step_stride);
    next_b_ = *(of_b_ += scales_.b[0].step_stride);
  }

  WS_DEVICE float of_row(int block, int lower) const { return rows_[2 * block + lower]; }
  WS_DEVICE float of_half(int half) const { return half == 0 ? halves_[0] : halves_[1]; }

 private:
  static constexpr int kLoads = (Blocks + 1) / 2;

  const Scales& scales_;
  const float* of_a_[kLoads];
  const float* of_b_;
  float rows_[2 * Blocks];
  float halves_[2];
  float next_a_[kLoads];
  float next_b_;
};

}  // namespace warpsmith::matmul
