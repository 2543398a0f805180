// The Hopper kernel's loads. Four threads issue them: two for each operand, which take turns by
// step.
//
// A lone thread needs about 135 cycles a box, and a small tile's step lasts only 256.
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {

template <class S, class TileScheduler>
WS_DEVICE void load_operands(const Problem& problem, const TensorMaps& maps,
                             const SharedLayout& layout, TileScheduler& jobs, Pipeline& pipeline,
                             char* ring, int producer) {
  const int rank = jobs.rank();
  const Tiling& tiling = problem.tiling;
  const bool is_b = producer % 2 == 1;
  const Boxes boxes = is_b ? layout.b : layout.a;
  const Operand& operand = is_b ? problem.b[0] : problem.a;
  const bool transposed = operand.transposed;
  // Blocks in a row of the cluster share a, and blocks in a column share b.
  const int sharers = is_b ? tiling.cluster_rows : tiling.cluster_columns;
  const int own = is_b ? tiling.rank_row(rank) : tiling.rank_column(rank);
  const uint16_t receivers = 1 << rank | 1 << (rank ^ (is_b ? 1 : tiling.cluster_rows));
  // Gated, b's tile is the same rows of two matrices.
  const int halves = is_b && problem.epilogue.gated ? 2 : 1;
  const int tile_rows = boxes.count * boxes.rows;
  const int half_rows = halves == 2 ? tile_rows / 2 : tile_rows;
  const OperandMaps* own_maps = is_b ? maps.b : &maps.a;
  ring += is_b ? layout.a_bytes : 0;
  ptx::tma_prefetch_map(own_maps->whole);

  if (S::kBlocksAnSm > 1 && layout.b_is_settled && layout.least_bytes == 0) ptx::admit_next_grid();

  int step = producer / 2;
  if (step == 1) pipeline.advance();
  for (bool is_first = true; !jobs.empty(); is_first = false) {
    const Job job = jobs.pop();
    const auto [outer, inner] = problem.inner_batches.divide_as<uint32_t>(job.batch);
    const int z = operand.batch_strides[0] == 0 ? 0 : inner;
    const int w = operand.batch_strides[1] == 0 ? 0 : outer;
    // Rows past the operand's last are left out where they can be. Only dropped sums see their
    // place.
    int top = is_b ? job.column : job.row;
    const int existing = smaller(larger((is_b ? problem.n : problem.m) - top, 0), half_rows);
    const int loaded = transposed ? (existing + 63) & ~63 : existing;
    const OperandMaps* first_product = own_maps;
    if (is_b != layout.swapped && top >= problem.part_starts[0]) {
      const int part = top >= problem.part_starts[1] ? 1 : 0;
      first_product = maps.more + part;
      top -= problem.part_starts[part];
    }
    // Memory would idle between two kernels, so weights that are settled fill the ring meanwhile.
    if (is_first && !(layout.b_is_settled && is_b != layout.swapped)) ptx::await_previous_grid();
#pragma unroll 1
    for (; step < job.steps; step += 2, pipeline.advance(), pipeline.advance()) {
      int k = (job.first_step + step) * kWgmmaDepth;
      const OperandMaps* matrices = k < problem.k ? first_product : maps.more + is_b;
      if (k >= problem.k) k = (k - problem.k) & -kWgmmaDepth;
      uint64_t* full = pipeline.acquire();
      ptx::mbarrier_arrive_expecting(full, halves * loaded * kSwizzledLineBytes);
      char* stage = ring + pipeline.stage() * layout.stage_bytes;
#pragma unroll 1
      for (int first = own * boxes.rows; first < tile_rows; first += sharers * boxes.rows) {
        const bool is_up = first >= half_rows;
        const int row = is_up ? first - half_rows : first;
        if (row >= loaded) continue;
        const TensorMap& map =
            row + boxes.rows > loaded ? matrices[is_up].last : matrices[is_up].whole;
        const ptx::Corner corner{transposed ? top + row : k, transposed ? k : top + row, z, w};
        char* box = stage + first * kSwizzledLineBytes;
        if (S::kBlocksAnSm > 1 && is_b && layout.streams_b) {
          ptx::tma_load_once(box, map, corner, full);
        } else if (sharers == 1) {
          ptx::tma_load(box, map, corner, full);
        } else {
          ptx::tma_multicast(box, map, corner, full, receivers);
        }
      }
    }
    step -= job.steps;
  }
  // Of a's two producers, the one whose turn would be next.
  if (!is_b && step == 0) pipeline.outlast_readers();
}

// The loading half of a main loop whose operands both go to shared memory as they are.
template <class S>
struct TmaProducer {
  using Shape = S;
  using Params = WgmmaParams<TensorMaps>;
  static constexpr int kProducerArrivals = 2;
  static constexpr int kProducerRegisters = 40;

  template <class TileScheduler>
  static WS_DEVICE void produce(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                char* ring, int warp) {
    if (!ptx::is_elected()) return;
    load_operands<S>(params.problem, params.operands, params.layout, jobs, pipeline, ring, warp);
  }
};

}  // namespace warpsmith::matmul
