// Steps 2 and 3: the scores never leave the registers.
//
// A block keeps a tile of queries in shared memory, and the keys and values pass through beside it.
// Each warp has rows of its own, so warps share nothing but those tiles. The values travel while
// the scores are made, and the next keys while the values are added up.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/engines.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

template <class Engine, int Threads, int Rows, int Columns>
__global__ void __launch_bounds__(Threads, 1)
    forward(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule) {
  if constexpr (kIsBuilt<Engine>) {
    using T = typename Engine::Element;
    constexpr int kBlocks = Rows / kWarpRows / (Threads / kWarpSize);
    T* const queries = dynamic_shared<T>();
    T* const keys = queries + Rows * Engine::kPitch;
    T* const values = keys + Columns * Engine::kPitch;
    ptx::await_previous_grid();
    // In shared memory, since the sums leave it no registers.
    Job& job = *reinterpret_cast<Job*>(values + Columns * Engine::kPitch);
    if (threadIdx.x == 0) job = schedule.job(problem, blockIdx.x);
    __syncthreads();
    if (job.row < 0) return;

    const int warp_row = threadIdx.x / kWarpSize * kBlocks * kWarpRows;
    const Exponents exponents(problem);
    const auto fetch = [&](T* target, const Heads& heads, Tile tile) {
      if (!tile) return;
      copy_tile<Engine, Columns, Threads>(target, heads, problem.dtype, job.sample,
                                          job.head / problem.group, job.keys, tile.column);
    };
    TileWalk<Rows, Columns, /*RowsAreKeys=*/false, /*Masked=*/true> walk(problem, job, job.head);
    Tile tile = walk.next();
    copy_tile<Engine, Rows, Threads>(queries, problem.query, problem.dtype, job.sample, job.head,
                                     job.queries, job.row);
    fetch(keys, problem.key, tile);
    ptx::wait_for_copies();

    float output[kBlocks][Engine::kWidth / 2] = {};
    OnlineSoftmax softmax[kBlocks];
    while (tile) {
      __syncthreads();
      fetch(values, problem.value, tile);
      const Tile next = walk.next();
      float scores[kBlocks][Columns / 2];
      Engine::multiply(scores, queries + warp_row * Engine::kPitch, keys);
      ptx::wait_for_copies();
      __syncthreads();
      fetch(keys, problem.key, next);

#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const int row = job.row + warp_row + i * kWarpRows;
        cap_scores<T>(scores[i], problem.cap);
        MaskRows<T, false>{problem, job.sample, job.head, row}.apply(scores[i], tile);
        hide_outside(scores[i], problem.band(job), row, tile.column);
        float corrections[2];
        if (softmax[i].weigh(scores[i], exponents, corrections)) scale_rows(output[i], corrections);
      }
      Engine::accumulate(output, scores, values);
      ptx::wait_for_copies();
      tile = next;
    }

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int row = job.row + warp_row + i * kWarpRows;
      softmax[i].finish(job.spoiled);
      softmax[i].add_sinks(problem.sinks, {job.head, job.head}, exponents, output[i]);
      softmax[i].normalise(output[i]);
      softmax[i].keep(problem, job, row, exponents);
      store_rows<Engine>(output[i], problem.output, problem.dtype, job, job.queries, row);
    }
  }
}

template <bool TensorCores>
Status launch_forward(const char* name, const Plan& plan, Stream stream) {
  return dispatch_engine<TensorCores>(plan.problem.dtype, plan.width, [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    constexpr Tiles kTiles = forward_tiles(TensorCores, Engine::kWidth);
    const LaunchShape shape{plan.blocks, kTiles.threads(), kTiles.forward_bytes()};
    return launch_kernel(name, forward<Engine, kTiles.threads(), kTiles.rows, kTiles.columns>,
                         shape.starting_early(), stream, plan.problem, plan.schedule);
  });
}

}  // namespace warpsmith::attention
