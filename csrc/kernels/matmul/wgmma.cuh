// Step 7, for Hopper: TMA feeds wgmma, and warps specialise.
//
// One block stays on each SM and takes tile after tile. Producer threads keep
// a ring of stages full; consumer warpgroups multiply straight from it, and hold nothing but their
// sums. Blocks of a cluster take neighbouring tiles, and each loads a part of the operand that they
// share and multicasts it. The tensor cores bound it, and with them the GPU's power.
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/wgmma_producer.cuh"
#include "kernels/matmul/wgmma_relay.cuh"
#include "kernels/matmul/wgmma_results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

static_assert(sizeof(PipelineBarriers) == kBarrierBytes && kMostStages == kMostWgmmaStages);

// kWgmmaShapes[Index], as constants that device code can use.
template <int Index>
struct Shape {
  static constexpr WgmmaShape kShape = kWgmmaShapes[Index];
  static constexpr int kGroups = kShape.groups;
  static constexpr int kGroupRows = kShape.group_rows;
  static constexpr int kRows = kShape.rows();
  static constexpr int kColumns = kShape.columns;
  static constexpr bool kAlternating = kShape.alternating;
  static constexpr int kBlocksAnSm = kShape.shares_sm() ? 2 : 1;
  static constexpr int kThreads = kShape.threads();
  static constexpr bool kMovesRegisters = kShape.moves_registers();
  static constexpr bool kCanGate = kShape.can_gate();
  static constexpr int kStoreColumns = kShape.store_columns();
  static constexpr int kStoreBytes = kShape.store_bytes();
  static constexpr int kRaggedPitch = kShape.ragged_pitch();
  // A thread's sums, as ptx::wgmma lays them out, for each 64 rows.
  static constexpr int kBlocks = kGroupRows / kWgmmaRows;
  using Sums = float[kBlocks][kColumns / 2];
};

// The main loop. One step's products are still running while the next one's are issued.
template <class T, class S, bool TransposedA, bool TransposedB, class Issued>
WS_DEVICE void multiply(typename S::Sums& sums, Pipeline& pipeline, const char* ring,
                        const SharedLayout& layout, int group_row, int steps, Issued all_issued) {
  int last = 0;
  int step = 0;
  // ptxas serialises the products if any path to the last wait could skip the loop.
#pragma unroll 1
  do {
    const char* stage = ring + pipeline.stage() * layout.stage_bytes;
    const TileDescriptor<TransposedA> a(stage + group_row * kSwizzledLineBytes);
    const TileDescriptor<TransposedB> b(stage + layout.a_bytes);
    pipeline.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kWgmmaDepth; k += 16) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        ptx::wgmma<T, TransposedA, TransposedB>(sums[block], a.at(block * kWgmmaRows, k),
                                                b.at(0, k), step > 0 || k > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (step > 0) pipeline.release(last);
    last = pipeline.stage();
    pipeline.advance();
  } while (++step < steps);
  all_issued();
  ptx::wgmma_wait<0>();
  pipeline.release(last);
}

template <class T, class S>
WS_DEVICE void consume(const Problem& problem, const TensorMaps& maps, const SharedLayout& layout,
                       uint64_t token, JobQueue& jobs, Pipeline& pipeline, char* ring, int warp) {
  constexpr int kWarpsInTile = S::kRows / S::kGroupRows * 4;
  const int group = warp / 4;
  const int group_row = S::kAlternating ? 0 : group * S::kGroupRows;
  const int warp_row = group_row + warp % 4 * kWarpRows;
  char* staging = ring + layout.stages * layout.stage_bytes + warp * layout.staging_bytes;
  if (!layout.ragged && threadIdx.x == 0) ptx::tma_prefetch_map(maps.output);
  ptx::await_previous_grid();

  for (int turn = 0; !jobs.empty(); ++turn) {
    const Job job = jobs.pop();
    if (S::kAlternating && turn % 2 != group) {
      pipeline.skip(job.steps);
      continue;
    }
    WarpResults<T, S> results(problem, maps, layout, staging, job, warp_row);
    // Alternating groups hand the tensor cores to each other through a named barrier each.
    if (S::kAlternating && turn > 0) ptx::barrier_wait(1 + group, 2 * kWarpgroupSize);
    const auto hand_over = [&] {
      if (S::kAlternating && !jobs.empty()) ptx::barrier_arrive(2 - group, 2 * kWarpgroupSize);
    };

    typename S::Sums sums;
#if __CUDACC_VER_MAJOR__ < 13
    // Left undefined, they are given values within the main loop, which serialises the products.
#pragma unroll
    for (auto& block : sums) {
#pragma unroll
      for (float& sum : block) sum = ptx::finished(0.0F);
    }
#endif
    with_layouts(problem, [&](auto a, auto b) {
      multiply<T, S, decltype(a)::value, decltype(b)::value>(sums, pipeline, ring, layout,
                                                             group_row, job.steps, hand_over);
    });
    if (job.row + warp_row >= problem.m || job.column >= problem.n) continue;
    const Relay<S::kBlocks, S::kColumns / 2> relay(problem, token, kWarpsInTile,
                                                   warp % kWarpsInTile);
    if (job.partial >= 0) {
      relay.send(job.partial, sums);
      continue;
    }
#pragma unroll 1
    for (int back = job.helpers; back > 0; --back)
      relay.add_from(blockIdx.x - back * problem.tiling.cluster(), sums);
    results.finish(sums);
  }
  wait_for_staging();
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksAnSm)
    wgmma(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
          const __grid_constant__ SharedLayout layout, uint64_t token,
          const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char ring[];
  constexpr int kConsumerWarps = 4 * S::kGroups;
  // An SM's 65,536 registers, or half of them with one consumer, shared out unevenly.
  constexpr int kProducerRegisters = 40;
  constexpr int kConsumerRegisters = S::kGroups == 1 ? 216 : 232;
  char* barriers =
      ring + layout.stages * layout.stage_bytes + kConsumerWarps * layout.staging_bytes;
  Pipeline pipeline(*reinterpret_cast<PipelineBarriers*>(barriers), layout.stages, /*producers=*/2,
                    S::kAlternating ? 4 : kConsumerWarps, problem.tiling.cluster());
  JobQueue jobs(problem.tiling, schedule, ptx::cluster_index(), ptx::cluster_rank());

  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  if (warp >= kConsumerWarps) {
    if constexpr (S::kMovesRegisters) ptx::give_up_registers<kProducerRegisters>();
    if (ptx::is_elected())
      produce<S>(problem, maps, layout, jobs, pipeline, ring, warp - kConsumerWarps);
  } else {
    if constexpr (S::kMovesRegisters) ptx::claim_registers<kConsumerRegisters>();
    consume<T, S>(problem, maps, layout, token, jobs, pipeline, ring, warp);
  }
}

template <int Index>
Status launch_wgmma_shape(const Plan& plan, const TensorMaps& maps, uint64_t token, Stream stream) {
  using S = Shape<Index>;
  const LaunchShape shape{plan.blocks, S::kThreads, shared_bytes_of(plan.shared, S::kShape),
                          plan.problem.tiling.cluster()};
  const auto kernel = plan.dtype == DType::kFloat16 ? wgmma<Half, S> : wgmma<BFloat16, S>;
  return launch_kernel("matmul::wgmma", kernel, shape.starting_early(), stream, plan.problem,
                       plan.schedule, plan.shared, token, maps);
}

}  // namespace warpsmith::matmul
