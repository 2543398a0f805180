// The backward pass for any call. It is also the repeatable one: no two blocks share a result.
//
// With P the weights, dP = dO Vᵀ and dS = P (dP - delta):
//   dQ = scale dS K        dK = scale dSᵀ Q        dV = Pᵀ dO
// Dropout multiplies dP, and the P in dV, by 0 or by its factor.
//
// One launch owns queries and walks the keys. A second owns keys and walks the queries, with
// everything transposed, so it is the same kernel. Both make P and dP again, which is seven
// products where five would do with atomics.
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

// Blocks that share a job, each with a part of the gradients' columns.
template <class Engine, bool RowsAreKeys>
inline constexpr int kParts = RowsAreKeys ? ceil_div(Engine::kWidth, kWidestKeyGradients) : 1;

// Q and dO, or K and V: the operands of the scores and of dP.
template <class Engine, int Rows, int Threads, bool OfKeys>
struct OperandPair {
  using T = typename Engine::Element;
  static constexpr int kElements = Rows * Engine::kPitch;
  T* first;

  WS_DEVICE T* second() const { return first + kElements; }
  WS_DEVICE void fetch(const GradientProblem& problem, const Job& job, int head, int row) const {
    const Span span = OfKeys ? job.keys : job.queries;
    copy_tile<Engine, Rows, Threads>(first, OfKeys ? problem.key : problem.query, problem.dtype,
                                     job.sample, head, span, row);
    copy_tile<Engine, Rows, Threads>(second(), OfKeys ? problem.value : problem.of_output,
                                     problem.dtype, job.sample, head, span, row);
  }
};

template <class Engine, int Threads, int Rows, int Columns, int Stages, bool RowsAreKeys>
__global__ void __launch_bounds__(Threads, 1)
    backward(const __grid_constant__ GradientProblem problem) {
  if constexpr (kIsBuilt<Engine>) {
    using T = typename Engine::Element;
    constexpr int kShare = Engine::kWidth / kParts<Engine, RowsAreKeys>;
    const OperandPair<Engine, Rows, Threads, RowsAreKeys> own{dynamic_shared<T>()};
    using Others = OperandPair<Engine, Columns, Threads, !RowsAreKeys>;
    const auto others_in = [&](int stage) {
      return Others{own.second() + own.kElements + stage * 2 * Others::kElements};
    };
    ptx::await_previous_grid();
    const Schedule& schedule = RowsAreKeys ? problem.by_keys : problem.by_queries;
    const Job job = schedule.job(problem, blockIdx.x / kParts<Engine, RowsAreKeys>);
    if (job.row < 0) return;

    const int first_column = blockIdx.x % kParts<Engine, RowsAreKeys> * kShare;
    const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
    const int row = job.row + warp_row;
    const Band band = problem.band(job, RowsAreKeys);
    const Exponents exponents(problem);
    const bool drops = problem.dropout.is_on();
    own.fetch(problem, job, job.head, job.row);

    float of_first[1][kShare / 2] = {};
    float of_values[1][kShare / 2] = {};
    // A head of keys takes gradients from every head of queries in its group.
    const int heads = RowsAreKeys ? problem.group : 1;
    for (int head = job.head * heads; head < (job.head + 1) * heads; ++head) {
      TileWalk<Rows, Columns, RowsAreKeys, /*Masked=*/true> walk(problem, job, head);
      const auto fetch = [&](Tile tile, int stage) {
        const int source = RowsAreKeys ? head : head / problem.group;
        if (tile) others_in(stage).fetch(problem, job, source, tile.column);
      };
      Tile next = walk.next();
      __syncthreads();
      fetch(next, 0);
      for (int stage = 0; next; stage = (stage + 1) % Stages) {
        const Tile tile = next;
        const Others other = others_in(stage);
        next = walk.next();
        // Past the barrier this tile is whole, and no warp still reads the one before.
        ptx::wait_for_copies();
        __syncthreads();
        if constexpr (Stages == 2) fetch(next, 1 - stage);

        const QueryTerms<RowsAreKeys> terms{
            problem.terms_of<Rows>(job, head, RowsAreKeys ? tile.column : row), Rows};
        float weights[1][Columns / 2];
        Engine::multiply(weights, own.first + warp_row * Engine::kPitch, other.first);
        cap_scores<T>(weights[0], problem.cap);
        MaskRows<T, RowsAreKeys>{problem, job.sample, head, row}.apply(weights[0], tile);
        hide_outside(weights[0], band, row, tile.column);
        terms.weigh(weights[0], exponents);
        KeptWeights<Columns / 2, RowsAreKeys> kept;
        if (drops) kept.draw(problem, job.sample, head, row, tile.column);
        if constexpr (RowsAreKeys) {
          float kept_weights[1][Columns / 2];
#pragma unroll
          for (int i = 0; i < Columns / 2; ++i) kept_weights[0][i] = weights[0][i];
          if (drops) kept.drop_others(kept_weights[0]);
          Engine::accumulate(of_values, kept_weights, other.second() + first_column);
        }

        float gradients[1][Columns / 2];
        // The cap's slopes need the scores, which there were no registers to keep.
        if (problem.cap > 0) {
          Engine::multiply(gradients, own.first + warp_row * Engine::kPitch, other.first);
          scale_by_cap_slopes<T>(weights[0], gradients[0], problem.cap);
        }
        Engine::multiply(gradients, own.second() + warp_row * Engine::kPitch, other.second());
        if (drops) kept.drop_others(gradients[0], problem.dropout.factor);
        terms.differentiate(gradients[0], weights[0]);
        if constexpr (!RowsAreKeys)
          add_to_mask_gradient<false>(problem, gradients[0], job.sample, head, row, tile.column);
        Engine::accumulate(of_first, gradients, other.first + first_column);
        if constexpr (Stages == 1) {
          __syncthreads();
          fetch(next, 0);
        }
      }
    }
    ptx::wait_for_copies();

    const Span span = RowsAreKeys ? job.keys : job.queries;
    scale_rows(of_first[0], {problem.scale, problem.scale});
    store_rows<Engine>(of_first[0], RowsAreKeys ? problem.of_key : problem.of_query, problem.dtype,
                       job, span, row, first_column);
    if constexpr (RowsAreKeys) {
      scale_rows(of_values[0], {problem.dropout.factor, problem.dropout.factor});
      store_rows<Engine>(of_values[0], problem.of_value, problem.dtype, job, span, row,
                         first_column);
    }
  }
}

template <class Engine, bool RowsAreKeys>
Status launch_side(const char* name, const GradientProblem& problem, Stream stream) {
  constexpr Tiles kTiles = backward_tiles(Engine::kTensorCores, Engine::kWidth);
  const int jobs = RowsAreKeys ? problem.by_keys.jobs : problem.by_queries.jobs;
  const LaunchShape shape{jobs * kParts<Engine, RowsAreKeys>, kTiles.threads(),
                          kTiles.backward_bytes()};
  return launch_kernel(
      name,
      backward<Engine, kTiles.threads(), kTiles.rows, kTiles.columns, kTiles.stages, RowsAreKeys>,
      shape.starting_early(), stream, problem);
}

template <bool TensorCores>
Status launch_backward(const char* name, const GradientPlan& plan, Stream stream) {
  return dispatch_engine<TensorCores>(plan.problem.dtype, plan.width, [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    const Status keys = launch_side<Engine, true>(name, plan.problem, stream);
    return keys.ok() ? launch_side<Engine, false>(name, plan.problem, stream) : keys;
  });
}

}  // namespace warpsmith::attention
