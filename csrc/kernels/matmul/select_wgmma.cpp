// The Hopper kernel's tile, cluster and split of K: every choice is given a time, and the least
// wins.
#include <cmath>
#include <cstdio>
#include <limits>

#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {
namespace {

struct Choice {
  int shape = 0;
  int cluster_rows = 1;
  int cluster_columns = 1;
  int slices = 1;
};

// One box where it can be, and two where blocks share the work or the halves differ.
Boxes boxes_of(int rows, bool transposed, bool halved) {
  if (transposed) return {static_cast<int>(ceil_div(rows, 64)), 64};
  return halved ? Boxes{2, rows / 2} : Boxes{1, rows};
}

void apply(const Choice& choice, Plan& plan, const DeviceFacts& facts, int max_stages, int slots,
           int band) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  Problem& problem = plan.problem;
  const bool gated = problem.epilogue.gated;
  Tiling& tiling = problem.tiling;
  tiling = {shape.rows(), gated ? shape.columns / 2 : shape.columns, choice.cluster_rows,
            choice.cluster_columns, static_cast<int>(ceil_div(problem.k, kWgmmaDepth))};
  const double square =
      std::sqrt(facts.sm_count * shape.columns / shape.rows()) / choice.cluster_rows;
  tiling.cover(problem.batches, problem.m, problem.n,
               band ? band : static_cast<int>(ceil_power_of_two(square * 0.75)));
  const int resident = facts.sm_count / tiling.cluster();
  const int tail = tiling.patches % resident;
  Schedule& schedule = plan.schedule;
  schedule = {smaller(tiling.patches, resident), tiling.patches};
  if (choice.slices != 1 && tail > 0) {
    const int shared = choice.slices == -1 && tiling.patches > resident ? tail + resident : tail;
    const int quota = choice.slices > 1 ? ceil_div(tiling.steps, choice.slices)
                                        : ceil_div(shared * tiling.steps, resident);
    const int span = choice.slices > 1 ? round_up(tiling.steps, quota) : tiling.steps;
    schedule = {
        tiling.patches > resident ? resident : static_cast<int>(ceil_div(shared * span, quota)),
        tiling.patches - shared, shared * span, Divisor(span), Divisor(quota)};
  }
  plan.blocks = int64_t{schedule.clusters} * tiling.cluster();
  plan.shape = choice.shape;

  SharedLayout& layout = plan.shared;
  layout.a = boxes_of(shape.rows(), problem.a.transposed, choice.cluster_columns > 1);
  layout.b = boxes_of(shape.columns, problem.b[0].transposed, gated || choice.cluster_rows > 1);
  layout.a_bytes =
      kSwizzledLineBytes *
      (problem.a.transposed ? shape.rows() : smaller<int>(shape.rows(), round_up(problem.m, 8)));
  layout.stage_bytes = layout.a_bytes + layout.b.count * layout.b.rows * kSwizzledLineBytes;
  const int room = facts.shared_bytes_per_block - kBarrierBytes;
  const int all = shape.group_rows / kWgmmaRows * shape.columns / shape.store_columns();
  if (slots == 0)
    slots = (room - 4 * layout.stage_bytes) / shape.consumer_warps() / shape.store_bytes();
  layout.staging_bytes = layout.ragged ? kWarpRows * shape.ragged_pitch() * 2
                                       : std::clamp(slots, 1, all) * shape.store_bytes();
  if (max_stages == 0)
    max_stages = (113 * 1024 - kBarrierBytes - shape.consumer_warps() * layout.staging_bytes) /
                 layout.stage_bytes;
  layout.stages =
      smaller((room - shape.consumer_warps() * layout.staging_bytes) / layout.stage_bytes,
              smaller(max_stages, 16));
}

}  // namespace

void plan_wgmma(Plan& plan, const DeviceFacts& facts) {
  Choice c{0, 2, 1, 1};
  int stages = 16, slots = 0, band = 0;
  if (getenv("WG"))
    sscanf(getenv("WG"), "%d,%d,%d,%d,%d,%d,%d", &c.shape, &c.cluster_rows, &c.cluster_columns,
           &c.slices, &stages, &slots, &band);
  if (plan.problem.epilogue.gated && !kWgmmaShapes[c.shape].can_gate()) c.shape = 0;
  apply(c, plan, facts, stages, slots, band);
}

}  // namespace warpsmith::matmul
