#include "kernels/projection/projection.h"

#include <set>

#include "gpus.h"

namespace warpsmith::projection {
namespace {

Args args_of(int64_t rows, std::initializer_list<int64_t> columns, int64_t depth, int bits,
             int64_t group_size = 128) {
  Args args{tensor(DType::kBFloat16, {rows, depth})};
  int64_t total = 0;
  for (const int64_t count : columns) {
    args.weights.push_back(
        bits == 16 ? Weight{tensor(DType::kBFloat16, {count, depth})}
                   : Weight{tensor(DType::kBits8, {count, round_up(depth, 32) * bits / 8}),
                            tensor(DType::kBits32, {count, ceil_div(depth, group_size)})});
    total += count;
  }
  args.format = {bits, group_size};
  args.output = tensor(DType::kBFloat16, {rows, total});
  return args;
}

TEST(ProjectionSelection, PlansFitTheirGpuAndTheirThreads) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const int bits : {4, 8, 16}) {
      for (const int64_t rows : {1, 3, 8, 9, 48}) {
        for (const int64_t depth : {8, 576, 2048, 14336, 53248}) {
          for (const int64_t columns : {1, 75, 2048, 128256}) {
            const auto selection = select(args_of(rows, {columns}, depth, bits, 32), gpu);
            ASSERT_TRUE(selection) << selection.reason();
            const Plan& plan = selection.plan();
            const Problem& problem = plan.problem;
            EXPECT_LT(plan.shared_bytes, gpu.shared_bytes_per_block);
            EXPECT_GE(int64_t{plan.blocks} / problem.slices.value() * problem.block_rows, rows);
            EXPECT_EQ(problem.first_pair(static_cast<int>(problem.slices.value())), problem.pairs);
            EXPECT_GE(problem.turns, 1);
            EXPECT_LE(problem.block_rows, plan.warps);
            EXPECT_LE(problem.turns * plan.warps / problem.splits * problem.block_rows * kTilePairs,
                      plan.warps * kWarpSize);
          }
        }
      }
    }
  }
}

TEST(ProjectionSelection, TwoBlocksOfOneRowShareAnSm) {
  for (const int bits : {4, 8, 16}) {
    const Plan plan = select(args_of(1, {2048}, 8192, bits), kHopper).plan();
    EXPECT_LE(2 * (plan.shared_bytes + 1024 + 512), kHopper.shared_bytes_per_sm);
    EXPECT_EQ(plan.blocks, kHopper.sm_count);
  }
}

TEST(ProjectionSelection, ABlockWithNoRoomBesideItAdmitsNoNextKernel) {
  for (const int64_t rows : {1, 2, 3, 7, 8}) {
    Args args = args_of(rows, {2048}, 8192, 16);
    args.weights_are_settled = true;
    EXPECT_EQ(select(args, kHopper).plan().problem.admitting_step < INT32_MAX,
              rows < 3 || rows == 8);
  }
}

TEST(ProjectionSelection, InAChainEverySmHasABlockWithRoomForAnother) {
  for (const int64_t rows : {1, 3, 4, 5}) {
    Args args = args_of(rows, {16}, 4096, 16);
    args.weights_are_settled = true;
    const Plan plan = select(args, kHopper).plan();
    EXPECT_EQ(plan.has_short_ring, rows > 3);
    EXPECT_LE(2 * (plan.shared_bytes + 1024 + 512), kHopper.shared_bytes_per_sm);
    EXPECT_EQ(plan.blocks, kHopper.sm_count);
  }
}

TEST(ProjectionSelection, AJumpLandsOnTheTeamsNextTile) {
  Args args = args_of(1, {5001, 33, 7000}, 256, 16);
  const Plan plan = select(args, kHopper).plan();
  const Problem& problem = plan.problem;
  const int stride = plan.warps / problem.splits * kTilePairs;
  int jumps = 0;
  for (int pair = 0; pair < problem.pairs; ++pair) {
    if (pair + stride + kTilePairs > problem.end_of_run(pair)) continue;
    ++jumps;
    for (int row = 0; row < kTileRows; ++row) {
      const Place from = problem.place(pair + row / 2, row % 2);
      const Place to = problem.place(pair + stride + row / 2, row % 2);
      ASSERT_EQ(from.weight, to.weight);
      ASSERT_EQ((to.row - from.row) * problem.weights[to.weight].pitch, problem.tile_jump);
    }
  }
  EXPECT_GT(jumps, 5800);
  args.weights[1].values.strides[0] = 512;
  EXPECT_EQ(select(args, kHopper).plan().problem.end_of_run(0), 0);
}

TEST(ProjectionSelection, Refusals) {
  EXPECT_FALSE(select(args_of(1, {64}, 256, 4, 24), kHopper));
  EXPECT_FALSE(select(args_of(1, {64}, 252, 16), kHopper));
  Args normed = args_of(1, {64}, 1 << 20, 4);
  normed.prologue.norm.weight = normed.input.data;
  EXPECT_FALSE(select(normed, kHopper));
}

TEST(ProjectionSegments, CoverALongRowInWholeGroups) {
  for (const int bits : {4, 8, 16}) {
    for (const int64_t group_size : {32, 2048, 1 << 20}) {
      const Plan plan = select(args_of(3, {75}, 120008, bits, group_size), kTuring).plan();
      const Problem& whole = plan.problem;
      EXPECT_EQ(plan.workspace_bytes, sizeof(float) * 2 * 3 * whole.pairs);
      int depth = 0;
      int bytes = 0;
      while (depth < whole.depth) {
        Problem part = whole;
        part.keep_segment(depth, plan.segment);
        EXPECT_EQ(part.weights[0].values, whole.weights[0].values + bytes);
        EXPECT_TRUE(bits == 16 || group_size > whole.depth || depth % group_size == 0);
        EXPECT_LT(2 * part.block_rows * part.staged_pitch, plan.shared_bytes);
        depth += part.depth;
        bytes += part.row_bytes;
        EXPECT_EQ(part.is_last_segment, depth == whole.depth);
      }
      EXPECT_EQ(bytes, whole.row_bytes);
    }
  }
}

TEST(ProjectionSelection, RowsOfNoWeightsAreUnpacked) {
  UnpackArgs args{args_of(1, {5}, 0, 4).weights[0], {4, 128}, tensor(DType::kFloat32, {5, 0})};
  // As PyTorch makes them.
  args.weight.values.strides[0] = args.output.strides[0] = 1;
  EXPECT_TRUE(select(args, kHopper));
}

TEST(ProjectionPairs, HoldEachRowOnceBesideItsPartner) {
  Args gated = args_of(1, {75, 75}, 64, 16);
  gated.epilogue.gated = true;
  gated.output = tensor(DType::kBFloat16, {1, 75});
  for (const auto& [args, distance] : {std::pair{gated, 75}, {args_of(1, {5, 9, 2}, 64, 16), 1}}) {
    const Problem problem = select(args, kHopper).plan().problem;
    std::set<std::pair<int, int>> met;
    for (int pair = 0; pair < problem.pairs; ++pair) {
      EXPECT_EQ(problem.place(pair, 1).column - problem.place(pair, 0).column, distance);
      for (const int half : {0, 1}) {
        const Place place = problem.place(pair, half);
        EXPECT_LT(place.row, problem.weights[place.weight].count);
        met.insert({place.weight, place.row});
      }
    }
    EXPECT_EQ(met.size(), problem.columns);
  }
}

TEST(ProjectionSwizzle, OneLoadOfAUnitMeetsEachBankOnce) {
  for (const int bits : {4, 8, 16}) {
    const int vectors = bits / 4;
    for (int unit = 0; unit < 8 / vectors; ++unit) {
      std::set<int> met;
      for (int i = 0; i < 8; ++i) {
        const int place = swizzled(bits, i / vectors, unit * vectors + i % vectors);
        EXPECT_EQ(place, swizzled(bits, i / vectors, unit * vectors) + i % vectors);
        met.insert(place);
      }
      EXPECT_EQ(met.size(), 8);
    }
  }
}

}  // namespace
}  // namespace warpsmith::projection
