// The loads of the Hopper kernel for quantised weights. One warp loads the codes, one the input,
// and two the groups' words. A stage has the input's tile and then the CodeTile.
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/quantized/line_copier.cuh"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {

template <int Tokens, bool Transposed>
class CodeProducer {
 public:
  using Params = WgmmaParams;
  static constexpr int kGroupThreads = 2 * kWarpSize;
  static constexpr int kProducerArrivals = 2 + kGroupThreads;

  template <class TileScheduler>
  static WS_DEVICE void produce(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                char* ring, int warp) {
    if (warp >= 2) return load_groups(params, jobs, pipeline, ring);
    if (!ptx::is_elected()) return;
    warp == 0 ? load_codes(params, jobs, pipeline, ring) : load_input(params, jobs, pipeline, ring);
  }

 private:
  // That L2 is asked for while the previous kernel runs. On an H200, more are slower.
  static constexpr int kPrefetchedSteps = 2;

  static WS_DEVICE void await_weights(const Weights& weights) {
    weights.are_settled ? ptx::admit_next_grid() : ptx::await_previous_grid();
  }

  template <class TileScheduler>
  static WS_DEVICE void load_codes(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                   char* ring) {
    const Weights& weights = params.operands.weights;
    // Calls visit(half, map, corner) with each box of a step. TMA counts 16 bits as an element.
    const auto for_each_box = [&](const Job& job, int step, auto visit) {
      const int k = (job.first_step + step) * weights.depth;
#pragma unroll
      for (int half = 0; half < (Transposed ? 1 : 2); ++half) {
        const HalfTile first = Transposed ? HalfTile{0, k} : weights.half_of(job.row, half);
        const int along = (Transposed ? job.row : k) / 16 * weights.bits;
        visit(half, params.operands.codes[first.weight], ptx::Corner{along, first.row, 0, 0});
      }
    };
    for (bool is_first = true; !jobs.empty(); is_first = false) {
      const Job job = jobs.pop();
      // Settled weights go straight to the ring, as far as it has room.
      const int waiting_step = !is_first ? -1 : weights.are_settled ? params.layout.stages : 0;
      if (weights.are_settled) ptx::admit_next_grid();
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, pipeline.advance()) {
        if (step == waiting_step) {
#pragma unroll 1
          for (int ahead = step; ahead < smaller(job.steps, step + kPrefetchedSteps); ++ahead)
            for_each_box(job, ahead, [](int, auto& map, auto at) { ptx::tma_prefetch(map, at); });
          await_weights(weights);
        }
        uint64_t* full = pipeline.acquire();
        ptx::mbarrier_arrive_expecting(full, weights.tile.code_bytes());
        char* tile = ring + pipeline.stage() * params.layout.stage_bytes + params.layout.a_bytes;
        for_each_box(job, step, [&](int half, const TensorMap& map, ptx::Corner at) {
          char* box = tile + half * kHalfLines * weights.tile.line_bytes;
          params.layout.streams_b ? ptx::tma_load_once(box, map, at, full)
                                  : ptx::tma_load(box, map, at, full);
        });
      }
    }
  }

  template <class TileScheduler>
  static WS_DEVICE void load_input(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                   char* ring) {
    const Weights& weights = params.operands.weights;
    const TensorMap& map = params.operands.input;
    ptx::tma_prefetch_map(map);
    for (bool is_first = true; !jobs.empty(); is_first = false) {
      const Job job = jobs.pop();
      if (is_first) ptx::await_previous_grid();
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, pipeline.advance()) {
        uint64_t* full = pipeline.acquire();
        ptx::mbarrier_arrive_expecting(full, 2 * weights.depth * params.operands.input_box_rows);
        char* stage = ring + pipeline.stage() * params.layout.stage_bytes;
#pragma unroll 1
        for (int i = 0; i * kChunkDepth < weights.depth; ++i) {
          const int k = (job.first_step + step) * weights.depth + i * kChunkDepth;
          ptx::tma_load(stage + i * Tokens * kSwizzledLineBytes, map, {k, job.column, 0, 0}, full);
        }
      }
    }
  }

  template <class TileScheduler>
  static WS_DEVICE void load_groups(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                    char* ring) {
    const Weights& weights = params.operands.weights;
    const int thread = threadIdx.x % kGroupThreads;
    for (bool is_first = true; !jobs.empty(); is_first = false) {
      const Job job = jobs.pop();
      if (is_first) {
        if (!Transposed) prefetch_groups(weights, job, thread);
        await_weights(weights);
      }
      const LineCopier<Transposed, kGroupThreads> lines(weights, job.row);
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, pipeline.advance()) {
        uint64_t* full = pipeline.acquire();
        char* tile = ring + pipeline.stage() * params.layout.stage_bytes + params.layout.a_bytes;
        lines.copy_groups(tile, (job.first_step + step) * weights.depth);
        ptx::mbarrier_arrive_after_copies(full);
      }
    }
    ptx::wait_for_copies();
  }

  static WS_DEVICE void prefetch_groups(const Weights& weights, const Job& job, int thread) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const HalfTile first = weights.half_of(job.row, half);
      const projection::Rows& rows = weights.rows[first.weight];
      if (first.row + thread >= rows.count) continue;
      ptx::prefetch_to_l2(rows.groups + (first.row + thread) * rows.groups_pitch +
                          (job.first_step * weights.depth >> weights.group_shift));
    }
  }
};

}  // namespace warpsmith::quantized
