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
#include "kernels/matmul/wgmma_epilogue.cuh"
#include "kernels/matmul/wgmma_fixup.cuh"
#include "kernels/matmul/wgmma_pair.cuh"
#include "kernels/matmul/wgmma_producer.cuh"
#include "kernels/matmul/wgmma_swapped.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

struct Barriers {
  PipelineBarriers stages;
  uint64_t inboxes[4];
};
static_assert(sizeof(Barriers) == kBarrierBytes && kMostStages == kMostWgmmaStages);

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
  static constexpr bool kCanPair = kShape.can_pair();
  static constexpr bool kHasSpareRegisters = kShape.has_spare_registers();
  static constexpr int kStoreColumns = kShape.store_columns();
  static constexpr int kStoreBytes = kShape.store_bytes();
  static constexpr int kRaggedPitch = kShape.ragged_pitch();
  // A thread's sums, as ptx::wgmma lays them out, for each 64 rows.
  static constexpr int kBlocks = kGroupRows / kWgmmaRows;
  using Accumulators = float[kBlocks][kColumns / 2];
};

// The main loop. The tensor cores queue only about two products, so a small tile's would run dry
// behind a step's worth of bookkeeping. That is therefore spread out between them.
template <class T, class S, bool TransposedA, bool TransposedB, class Issued>
WS_DEVICE void multiply(typename S::Accumulators& sums, Pipeline& pipeline, const char* ring,
                        const SharedLayout& layout, int group_row, int steps, Issued all_issued) {
  const char* stage = ring + pipeline.stage() * layout.stage_bytes;
  TileDescriptor<TransposedA> a(stage + group_row * kSwizzledLineBytes);
  TileDescriptor<TransposedB> b(stage + layout.a_bytes);
  const int stage_lines = layout.stage_bytes / kSwizzledLineBytes;
  int step = 0;
  int last = -1;
  const auto issue = [&](int k) {
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      ptx::wgmma<T, TransposedA, TransposedB>(sums[block], a.at(block * kWgmmaRows, k), b.at(0, k),
                                              step > 0 || k > 0);
    }
  };
  pipeline.wait_until_full();
  // ptxas serialises the products if any path to the last wait could skip the loop.
#pragma unroll 1
  while (true) {
    ptx::wgmma_fence();
    issue(0);
    issue(16);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    pipeline.release(last);
    last = pipeline.stage();
    pipeline.advance();
    const int lines = (pipeline.stage() - last) * stage_lines;
    issue(32);
    const bool is_full = pipeline.is_full();
    issue(48);
    ptx::wgmma_commit();
    a.move(lines);
    b.move(lines);
    if (++step == steps) break;
    if (__builtin_expect(!is_full, 0)) pipeline.wait_until_full();
  }
  all_issued();
  ptx::wgmma_wait<0>();
  pipeline.release(last);
}

template <class T, class S>
WS_DEVICE void consume(const Problem& problem, const TensorMaps& maps, const SharedLayout& layout,
                       bool paired, uint64_t token, JobQueue& jobs, Pipeline& pipeline, char* ring,
                       Barriers& barriers, int warp) {
  constexpr int kWarpsInTile = S::kRows / S::kGroupRows * 4;
  const bool swapped = S::kHasSpareRegisters && layout.swapped;
  const int group = warp / 4;
  const int group_row = S::kAlternating ? 0 : group * S::kGroupRows;
  const int warp_row = group_row + warp % 4 * kWarpRows;
  // Of a pair's warps only half store results, and each has the staging memory of two.
  const int inbox = warp % (kWarpsInTile / 2);
  char* stagings = ring + layout.stages * layout.stage_bytes;
  char* staging = stagings + (paired ? 2 * inbox : warp) * layout.staging_bytes;
  if (!layout.ragged && threadIdx.x == 0) ptx::tma_prefetch_map(maps.output);
  ptx::await_previous_grid();

  for (int turn = 0; !jobs.empty(); ++turn) {
    const Job job = jobs.pop();
    if (S::kAlternating && turn % 2 != group) {
      pipeline.skip(job.steps);
      continue;
    }
    WarpEpilogue<T, S> results(problem, maps, layout, staging, job, warp_row);
    const SwappedEpilogue<T, S> swapped_results(problem, layout, job, group_row, warp);
    // Alternating groups hand the tensor cores to each other through a named barrier each.
    if (S::kAlternating && turn > 0) ptx::barrier_wait(1 + group, 2 * kWarpgroupSize);
    const auto hand_over = [&] {
      if (S::kAlternating && !jobs.empty()) ptx::barrier_arrive(2 - group, 2 * kWarpgroupSize);
    };

    typename S::Accumulators sums;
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
    const int first_row = job.row + (swapped ? group_row : warp_row);
    if (first_row >= problem.m || job.column >= problem.n) continue;
    const StreamKFixup<S::kBlocks, S::kColumns / 2> fixup(problem, token, kWarpsInTile,
                                                          warp % kWarpsInTile);
    if (paired) {
      const Inbox<S::kColumns / 2> box(staging, &barriers.inboxes[inbox]);
      if (const int keeper = warp / (kWarpsInTile / 2); keeper != ptx::cluster_rank()) {
        box.send(keeper, sums[0]);
        continue;
      }
      box.add_to(sums[0]);
    } else if (job.partial >= 0) {
      fixup.send(job.partial, sums);
      continue;
    } else {
#pragma unroll 1
      for (int back = job.helpers; back > 0; --back)
        fixup.add_from(blockIdx.x - back * problem.tiling.cluster(), sums);
    }
    if (swapped) {
      swapped_results.finish(sums, stagings + 4 * group * layout.staging_bytes, maps.output);
    } else {
      results.finish(sums);
    }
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
  auto& barriers = *reinterpret_cast<Barriers*>(ring + layout.stages * layout.stage_bytes +
                                                kConsumerWarps * layout.staging_bytes);
  const bool paired = S::kCanPair && schedule.paired;
  if (paired && threadIdx.x < 4) Inbox<S::kColumns / 2>::open(&barriers.inboxes[threadIdx.x]);
  Pipeline pipeline(barriers.stages, layout.stages, /*producers=*/2,
                    S::kAlternating ? 4 : kConsumerWarps, problem.tiling.cluster());
  // A pair shares no loads, so its blocks take their jobs singly.
  const int rank = paired ? 0 : ptx::cluster_rank();
  JobQueue jobs(problem.tiling, schedule, paired ? blockIdx.x : ptx::cluster_index(), rank);

  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  if (warp >= kConsumerWarps) {
    if constexpr (S::kMovesRegisters) ptx::give_up_registers<kProducerRegisters>();
    if (ptx::is_elected())
      produce<S>(problem, maps, layout, jobs, pipeline, ring, rank, warp - kConsumerWarps);
  } else {
    if constexpr (S::kMovesRegisters) ptx::claim_registers<kConsumerRegisters>();
    consume<T, S>(problem, maps, layout, paired, token, jobs, pipeline, ring, barriers, warp);
  }
}

template <int Index>
Status launch_wgmma_shape(const Plan& plan, const TensorMaps& maps, uint64_t token, Stream stream) {
  using S = Shape<Index>;
  const LaunchShape shape{plan.blocks, S::kThreads, shared_bytes_of(plan.shared, S::kShape),
                          plan.schedule.paired ? 2 : plan.problem.tiling.cluster()};
  const auto kernel = plan.dtype == DType::kFloat16 ? wgmma<Half, S> : wgmma<BFloat16, S>;
  return launch_kernel("matmul::wgmma", kernel, shape.starting_early(), stream, plan.problem,
                       plan.schedule, plan.shared, token, maps);
}

}  // namespace warpsmith::matmul
