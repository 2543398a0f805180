// The loads of the Hopper kernel for quantised weights. One warp loads the codes, one the input,
// and two the groups' words. A stage has the input's tile and then the CodeTile, whose words
// are in a GroupRing unless it is transposed.
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/quantized/line_copier.cuh"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {

// A copy takes a cycle of shared memory for each line that it touches, and the tensor cores wait
// for that. So a line's words are copied for several steps at once, ahead of their stages, to a
// ring that has twice as many slots. It follows the stages: [line][slot][word].
class GroupRing {
 public:
  WS_DEVICE GroupRing(const WgmmaParams& params, const char* stages)
      : weights_(params.operands.weights),
        first_(stages + params.layout.stages * params.layout.stage_bytes),
        slots_(2 * params.layout.stages) {}

  // Of the first line.
  WS_DEVICE const char* words(int slot) const { return first_ + offset_of(slot); }
  WS_DEVICE int offset_of(int slot) const { return slot << (weights_.tile.word_shift + 2); }

  // The words of `steps` steps from `k` on, a power of two, as far as `wanted` steps are left.
  template <class Lines>
  WS_DEVICE void copy(const Lines& lines, int slot, int k, int steps, int wanted) const {
    const int word_shift = weights_.tile.word_shift;
    const int word = threadIdx.x & ((1 << word_shift) - 1);
    const int ahead = threadIdx.x >> word_shift & (steps - 1);
    if (ahead >= wanted) return;
    slot += slot + ahead < slots_ ? ahead : ahead - slots_;
    const int group = ((k + ahead * weights_.depth) >> weights_.group_shift) + word;
    lines.copy_column(const_cast<char*>(words(slot)) + 4 * word, group, 0,
                      word_shift + __ffs(steps) - 1);
  }

 private:
  const Weights& weights_;
  const char* first_;
  int slots_;
};

template <int Tokens, bool Transposed>
class CodeProducer {
 public:
  using Params = WgmmaParams;
  static constexpr int kGroupThreads = 2 * kWarpSize;
  static constexpr int kProducerArrivals = 2 + kGroupThreads;
  static constexpr int kProducerRegisters = Tokens <= kMostFewTokens ? 56 : 40;

  template <class TileScheduler>
  static WS_DEVICE void produce(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                char* ring, int warp) {
    if (warp >= 2) return load_groups(params, jobs, pipeline, ring);
    if (!ptx::is_elected()) return;
    warp == 0 ? load_codes(params, jobs, pipeline, ring) : load_input(params, jobs, pipeline, ring);
  }

 private:
  // That L2 is asked for while the previous kernel runs. On an H200, more are slower.
  static constexpr int kPrefetchedSteps = Tokens <= kMostFewTokens ? 1 : 2;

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
    for (bool is_first = true; !jobs.empty(); is_first = false) {
      const Job job = jobs.pop();
      const LineCopier<Transposed, kGroupThreads> lines(weights, job.row);
      if (is_first) {
        if (!Transposed)
          lines.prefetch_groups(job.first_step * weights.depth, job.steps * weights.depth);
        await_weights(weights);
      }
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, pipeline.advance()) {
        uint64_t* full = pipeline.acquire();
        const int k = (job.first_step + step) * weights.depth;
        if constexpr (Transposed) {
          lines.copy_groups(
              ring + pipeline.stage() * params.layout.stage_bytes + params.layout.a_bytes, k);
        } else if (step == 0 || ((step - 1) & (params.operands.copied_steps - 1)) == 0) {
          // The first step has a copy of its own, so that it waits for no other.
          const int steps = step == 0 ? 1 : params.operands.copied_steps;
          GroupRing(params, ring).copy(lines, pipeline.slot(), k, steps, job.steps - step);
        } else {
          __syncwarp();
          if (ptx::is_elected()) ptx::mbarrier_arrive(full, kWarpSize);
          continue;
        }
        ptx::mbarrier_arrive_after_copies(full);
      }
    }
    ptx::wait_for_copies();
  }
};

}  // namespace warpsmith::quantized
