// Step 7, for Hopper: TMA feeds wgmma, and warps specialise.
//
// One block stays on each SM and takes tile after tile. Producer warps keep a ring of stages full,
// and consumer warpgroups multiply from it. The tensor cores bound it, and with them the GPU's
// power. The kernel is made of three parts:
//
//   Mainloop       loads and multiplies one job: wgmma_mainloop.cuh, wgmma_fp8.cuh,
//                  quantized/wgmma_mainloop.cuh or quantized/wgmma_few_tokens.cuh
//   TileScheduler  says which job is next, and adds up a split tile: wgmma_scheduler.cuh
//   Epilogue       turns accumulators into results: wgmma_swapped.cuh, or
//                  quantized/wgmma_epilogue.cuh
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/warpgroup.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/matmul/wgmma_shapes.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

struct Barriers {
  PipelineBarriers stages;
  uint64_t inboxes[4];
};
static_assert(sizeof(Barriers) == kBarrierBytes && kMostStages == kMostWgmmaStages);

template <class Mainloop, class TileScheduler, class Epilogue>
WS_DEVICE void consume(const typename Mainloop::Params& params, TileScheduler& scheduler,
                       Pipeline& pipeline, char* ring, int warp) {
  using S = typename Mainloop::Shape;
  const SharedLayout& layout = params.layout;
  const int group = warp / 4;
  char* stagings = ring + layout.stages * layout.stage_bytes;
  char* staging = stagings + scheduler.staging_of(warp) * layout.staging_bytes;
  Epilogue::prepare(params);
  ptx::await_previous_grid();

  for (int turn = 0; !scheduler.empty(); ++turn) {
    const auto job = scheduler.pop();
    if (S::kAlternating && turn % 2 != group) {
      pipeline.skip(job.steps);
      continue;
    }
    Epilogue epilogue(params, job, stagings, staging, warp);
    // Alternating groups hand the tensor cores to each other through a named barrier each.
    if (S::kAlternating && turn > 0) ptx::barrier_wait(1 + group, 2 * kWarpgroupSize);
    const auto hand_over = [&] {
      if (S::kAlternating && !scheduler.empty()) ptx::barrier_arrive(2 - group, 2 * kWarpgroupSize);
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
    Mainloop::multiply(params, job, sums, pipeline, ring, warp, hand_over);
    if (epilogue.is_outside()) continue;
    if (scheduler.gather(job, sums, staging, warp)) epilogue.finish(sums);
  }
  Epilogue::drain();
}

template <class Mainloop, class TileScheduler, class Epilogue>
__global__ void __launch_bounds__(Mainloop::Shape::kThreads, Mainloop::Shape::kBlocksAnSm)
    wgmma(const __grid_constant__ typename Mainloop::Params params) {
  using S = typename Mainloop::Shape;
  extern __shared__ __align__(1024) char ring[];
  constexpr int kConsumerWarps = 4 * S::kGroups;
  // The block's share of an SM's 65,536 registers is divided unevenly.
  constexpr int kProducerRegisters = Mainloop::kProducerRegisters;
  constexpr int kConsumerRegisters =
      ((S::kGroups == 1 ? 256 : 504) - kProducerRegisters) / S::kGroups;
  const SharedLayout& layout = params.layout;
  auto& barriers = *reinterpret_cast<Barriers*>(ring + layout.stages * layout.stage_bytes +
                                                kConsumerWarps * layout.staging_bytes);
  TileScheduler::prepare(params, barriers.inboxes);
  Pipeline pipeline(barriers.stages, layout.stages, Mainloop::kProducerArrivals,
                    S::kAlternating ? 4 : kConsumerWarps, TileScheduler::sharers(params));
  TileScheduler scheduler(params, barriers.inboxes);

  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  if (warp >= kConsumerWarps) {
    if constexpr (S::kMovesRegisters) ptx::give_up_registers<kProducerRegisters>();
    Mainloop::produce(params, scheduler, pipeline, ring, warp - kConsumerWarps);
  } else {
    if constexpr (S::kMovesRegisters) ptx::claim_registers<kConsumerRegisters>();
    consume<Mainloop, TileScheduler, Epilogue>(params, scheduler, pipeline, ring, warp);
  }
}

}  // namespace warpsmith::matmul
