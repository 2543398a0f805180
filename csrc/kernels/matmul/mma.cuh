// The GEMM for tensor cores without wgmma. A block takes one job, and is made of three parts:
//
//   Mainloop       loads and multiplies: mma_mainloop.cuh, mma_fp8.cu or
//                  quantized/mma_mainloop.cuh
//   TileScheduler  says which job is the block's
//   Epilogue       turns accumulators into results
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "kernels/matmul/epilogue.cuh"

namespace warpsmith::matmul {

// A block for each tile, or for each slice of its K. merge_slices.cu then adds those up.
struct SplitKScheduler {
  using Problem = matmul::Problem;
  static constexpr bool kMayBeIdle = false;
  static WS_DEVICE Job job(const Problem& problem) { return problem.tiling.job(blockIdx.x); }
};

// The accumulators go through shared memory to epilogue.cuh, `Rows` of the tile at a time.
template <class T, int Rows, class Tile = AccumulatorTile<Rows, 128>>
struct SharedEpilogue {
  template <class Problem, class Job>
  static WS_DEVICE void prefetch(const Problem& problem, const Job& job) {
    Tile::template prefetch<T>(problem, job);
  }

  template <class Problem, class Job, class Mainloop>
  static WS_DEVICE void finish(const Problem& problem, const Job& job, const Mainloop& mainloop,
                               const typename Mainloop::Accumulators& sums) {
    static_assert(Tile::kBytes <= Mainloop::kRingBytes);
#pragma unroll 1
    for (int first_row = 0; first_row < Mainloop::kRows; first_row += Rows) {
      __syncthreads();
      mainloop.template write<Tile>(sums, first_row);
      Tile::template finish<T, kVectorWidth<T>>(problem, job, first_row);
    }
  }
};

template <class Mainloop, class TileScheduler, class Epilogue>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kBlocksAnSm)
    mma(const __grid_constant__ typename TileScheduler::Problem problem,
        const __grid_constant__ typename Mainloop::Operands operands) {
  if constexpr (Mainloop::kIsSupported) {
    const auto job = TileScheduler::job(problem);
    if (TileScheduler::kMayBeIdle && job.steps == 0) return;
    Mainloop mainloop(problem, operands, job);
    ptx::await_previous_grid();
    typename Mainloop::Accumulators sums = {};
    mainloop.multiply(problem, job, sums, [&] { Epilogue::prefetch(problem, job); });
    Epilogue::finish(problem, job, mainloop, sums);
  }
}

// For a main loop that needs nothing but the Problem.
struct NoOperands {};

// A warp's 64 rows of accumulators from (row, column) of the tile on, as ptx::mma leaves them.
template <class Tile, int Eights>
WS_DEVICE void write_warp_tile(const float (&sums)[4][Eights][4], int row, int column,
                               int first_row) {
  const int lane = threadIdx.x % kWarpSize;
  if (row / Tile::kRows * Tile::kRows != first_row) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int j = 0; j < Eights; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      float& target = Tile::at(row % Tile::kRows + 8 * i + lane / 4, column + 8 * j + lane % 4 * 2);
      reinterpret_cast<float2&>(target) = {pair[0], pair[1]};
    }
  }
}

}  // namespace warpsmith::matmul
