// Steps 2 and 3: the scores never leave the registers.
//
// A block keeps a tile of queries in shared memory, and the keys and values pass through beside it.
// Each warp has rows of its own, so warps share nothing but those tiles. The values travel while
// the scores are made, and the next keys while the values are added up.
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/dropout.cuh"
#include "kernels/attention/engines.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

template <class Engine, bool Plain>
inline constexpr Tiles kForwardTiles =
    forward_tiles(Engine::kTensorCores, Engine::kWidth, Plain, kCodeCapability);

// As copy_tile(), from the job's pages. It reads no key that the window hides from all its queries.
template <class Engine, int Rows, int Threads>
WS_DEVICE void copy_pages(typename Engine::Element* tile, const Heads& heads, const Paging& paging,
                          ForwardJob& job, int64_t start, int row) {
  constexpr int N = kVectorWidth<typename Engine::Element>;
  constexpr int kVectors = Engine::kWidth / N;
  const int column = threadIdx.x % kVectors * N;
  const int* table = paging.table + (job.sequence - 1) * paging.table_pitch;
#pragma unroll 4
  for (int line = threadIdx.x / kVectors; line < Rows; line += Threads / kVectors) {
    const auto [entry, token] = paging.page_size.divide_as<uint32_t>(row + line);
    const bool is_needed = row + line >= job.band.lowest && row + line < job.band.columns;
    const int page = is_needed ? table[entry] : 0;
    const bool is_there = page >= 0 && page < paging.pages;
    if (is_needed && !is_there) job.spoiled = true;
    Engine::template copy</*Once=*/!Engine::kTensorCores>(
        tile + Engine::place(line, column), heads, paging.dtype,
        start + heads.offset(page, 0, token), column, is_needed && is_there);
  }
}

// `Plain` is as in Problem::is_plain().
template <class Engine, bool Plain, bool Paged = false>
__global__ void __launch_bounds__(kForwardTiles<Engine, Plain>.threads(), 1)
    forward(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
            const __grid_constant__ Paging paging) {
  if constexpr (kIsBuilt<Engine>) {
    using T = typename Engine::Element;
    constexpr Tiles kTiles = kForwardTiles<Engine, Plain>;
    constexpr int kThreads = kTiles.threads();
    constexpr int kRows = kTiles.rows;
    constexpr int kColumns = kTiles.columns;
    constexpr int kBlocks = kRows / kWarpRows / kTiles.warps;
    T* const queries = dynamic_shared<T>();
    T* const keys = queries + kRows * Engine::kPitch;
    T* const values = keys + kColumns * Engine::kPitch;
    auto& job = *reinterpret_cast<ForwardJob*>(values + kColumns * Engine::kPitch);
    ptx::await_previous_grid();
    if (threadIdx.x == 0) {
      const Job own = schedule.job(problem, blockIdx.x);
      const auto start_of = [&](const Heads& heads) {
        return heads.offset(own.sample, own.head / problem.group, own.keys.start);
      };
      job = {own, start_of(problem.key), start_of(problem.value), problem.band(own)};
    }
    __syncthreads();
    if (job.row < 0) return;

    const int warp_row = threadIdx.x / kWarpSize * kBlocks * kWarpRows;
    const Exponents exponents(problem, /*may_be_masked=*/!Plain);
    const auto fetch = [&](T* target, const Heads& heads, int64_t start, Tile tile) {
      if (!tile) return;
      if constexpr (Paged)
        return copy_pages<Engine, kColumns, kThreads>(target, heads, paging, job, start,
                                                      tile.column);
      copy_tile<Engine, kColumns, kThreads>(target, heads, problem.dtype, start, job.band.columns,
                                            tile.column);
    };
    // Only an fp8 cache has scales, and the tensor cores do not take that here.
    const auto rescale = [&](auto& fragment, const float* scales) {
      if (!Paged || Engine::kTensorCores || scales == nullptr) return;
      scale_rows(fragment, {scales[job.head / problem.group], scales[job.head / problem.group]});
    };
    TileWalk<kRows, kColumns, /*RowsAreKeys=*/false, /*Masked=*/true> walk(problem, job, job.head);
    Tile tile = walk.next();
    copy_tile<Engine, kRows, kThreads>(queries, problem.query, problem.dtype, job.sample, job.head,
                                       job.queries, job.row);
    fetch(keys, problem.key, job.key_start, tile);
    ptx::wait_for_copies();

    float output[kBlocks][Engine::kWidth / 2] = {};
    OnlineSoftmax softmax[kBlocks];
    while (tile) {
      __syncthreads();
      fetch(values, problem.value, job.value_start, tile);
      float scores[kBlocks][kColumns / 2];
      Engine::template multiply<Plain ? 8 : 4>(scores, queries + warp_row * Engine::kPitch, keys);
      ptx::wait_for_copies();
      __syncthreads();
      const Tile next = walk.next();
      fetch(keys, problem.key, job.key_start, next);

      const int first_row = job.row + warp_row;
      if (!Plain || tile.altered ||
          !is_inside(job.band, first_row, kBlocks * kWarpRows, tile.column, kColumns)) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          const int row = first_row + i * kWarpRows;
          rescale(scores[i], paging.scales[0]);
          if constexpr (!Plain) cap_scores<T>(scores[i], problem.cap);
          MaskRows<T, false>{problem, job.sample, job.head, row}.template apply<Plain>(scores[i],
                                                                                       tile);
          hide_outside(scores[i], job.band, row, tile.column);
        }
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        float corrections[2];
        if (softmax[i].follow(scores[i], exponents, corrections))
          scale_rows(output[i], corrections);
        if constexpr (!Plain) {
          softmax[i].exponentiate(scores[i], exponents);
          if (Paged || !problem.dropout.is_on()) continue;
          KeptWeights<kColumns / 2, /*RowsAreKeys=*/false> kept;
          kept.draw(problem, job.sample, job.head, first_row + i * kWarpRows, tile.column);
          kept.drop_others(scores[i]);
        }
      }
      // With no branch from here on, the compiler puts the exponentials between the mma. The other
      // calls lack the registers for that.
      if constexpr (Plain) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) softmax[i].exponentiate(scores[i], exponents);
      }
      Engine::accumulate(output, scores, values);
      ptx::wait_for_copies();
      tile = next;
    }

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int row = job.row + warp_row + i * kWarpRows;
      rescale(output[i], paging.scales[1]);
      softmax[i].finish(job.spoiled);
      softmax[i].add_sinks(problem.sinks, {job.head, job.head}, exponents, output[i]);
      softmax[i].normalise(output[i], Plain ? 1 : problem.dropout.factor);
      softmax[i].keep(problem, job, row, exponents);
      store_rows<Engine>(output[i], problem.output, problem.dtype, job, job.queries, row);
    }
  }
}

template <bool TensorCores>
Status launch_forward(const char* name, const Plan& plan, Stream stream) {
  return dispatch_engine<TensorCores>(plan.problem.dtype, plan.width, [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    constexpr bool kHasPlain = TensorCores && Engine::kWidth <= 128;
    const auto kernel = plan.paging.lengths != nullptr ? forward<Engine, false, /*Paged=*/true>
                        : plan.problem.is_plain()      ? forward<Engine, kHasPlain>
                                                       : forward<Engine, false>;
    const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
    return launch_kernel(name, kernel, shape.starting_early(), stream, plan.problem, plan.schedule,
                         plan.paging);
  });
}

}  // namespace warpsmith::attention
