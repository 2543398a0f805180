#include <numeric>
#include <vector>

#include "gpus.h"
#include "kernels/attention/step.h"

namespace warpsmith::attention {
namespace {

StepArgs step_args(int64_t sequences, int64_t heads, int64_t key_heads, int64_t size) {
  const TensorView queries = tensor(DType::kBFloat16, {sequences, heads, size});
  const TensorView keys = tensor(DType::kBFloat16, {sequences, key_heads, size});
  const TensorView cache = tensor(DType::kBFloat16, {100, 16, key_heads, size});
  StepArgs args{{{queries, keys, keys}, {cache, cache}}, tensor(DType::kBits32, {sequences, 900})};
  args.output = queries;
  return args;
}

TEST(StepSelection, WithoutArrivalsTheWorkspaceHasRoomForThem) {
  StepArgs args = step_args(7, 32, 8, 128);
  const size_t without = select(args, kEveryGpu[0]).plan().workspace_bytes;
  int arrivals[7 * 8] = {};
  args.arrivals = arrivals;
  EXPECT_EQ(without, select(args, kEveryGpu[0]).plan().workspace_bytes + sizeof(arrivals));
}

TEST(StepSelection, EverySmHasABlockAndEverySequenceTwoSlots) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const int64_t sequences : {1, 7, 32}) {
      for (const int64_t key_heads : {1, 8, 40}) {
        const auto selection = select(step_args(sequences, 2 * key_heads, key_heads, 64), gpu);
        ASSERT_TRUE(selection) << selection.reason();
        const StepPlan& plan = selection.plan();
        EXPECT_GE(plan.blocks, gpu.sm_count);
        EXPECT_GE(plan.problem.slots, 2 * sequences);
        EXPECT_LE(plan.problem.slots * key_heads, plan.blocks);
      }
    }
  }
}

TEST(StepSelection, ManyOrShortSequencesStayWhole) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    const auto many = select(step_args(33, 16, 2, 128), gpu);
    ASSERT_EQ(static_cast<bool>(many), gpu.has_hopper_kernels);
    if (many) {
      EXPECT_EQ(many.plan().blocks, 66);
      EXPECT_EQ(many.plan().workspace_bytes, 0U);
    }
    StepArgs args = step_args(3, 16, 2, 128);
    args.table = tensor(DType::kBits32, {3, 9});
    EXPECT_EQ(select(args, gpu).plan().problem.slots, 3);
  }
}

TEST(StepSelection, Refusals) {
  EXPECT_TRUE(select(step_args(32, 16, 1, 128), kHopper));
  EXPECT_FALSE(select(step_args(32, 17, 1, 128), kHopper));
  EXPECT_TRUE(select(step_args(1, 15, 1, 256), kHopper));
  EXPECT_FALSE(select(step_args(1, 16, 1, 256), kHopper));
  EXPECT_FALSE(select(step_args(1, 4, 1, 272), kHopper));
  EXPECT_FALSE(select(step_args(1, 4, 1, 24), kHopper));
}

TEST(StepSelection, OnlyTheQueriesHeadsMayLieApart) {
  for (int role = 0; role < 3; ++role) {
    StepArgs args = step_args(3, 8, 2, 256);
    args.newest[role].strides[1] = 512;
    const auto selection = select(args, kHopper);
    EXPECT_EQ(selection ? selection.plan().problem.query_pitch : 0, role == 0 ? 512 : 0);
  }
}

TEST(StepShapes, TakeHalfAnSmAndHoldTheirResultsInTheirTiles) {
  for (const StepShape shape : {step_shape(64), step_shape(128), step_shape(256)}) {
    EXPECT_LE(2 * (shape.shared_bytes() + 1024), kHopper.shared_bytes_per_sm);
    EXPECT_LE(shape.most_queries() * shape.partial_pitch() * 4,
              2 * shape.warp_keys * shape.width * 2);
  }
}

TEST(StepPieces, AreTheShortestThatFitTheSlots) {
  const std::vector<int> batches[] = {
      {0}, {384}, {385}, {1 << 25}, {1, 1, 1, 100000}, std::vector<int>(8, 4097)};
  for (const std::vector<int>& lengths : batches) {
    const auto pieces_for = [&](int keys) {
      int64_t pieces = 0;
      for (const int length : lengths) pieces += larger<int64_t>(ceil_div(length, keys), 1);
      return pieces;
    };
    const int all = std::accumulate(lengths.begin(), lengths.end(), 0);
    const int keys = piece_keys(all, 384, 16, pieces_for);
    EXPECT_EQ(keys % 384, 0);
    EXPECT_LE(pieces_for(keys), 16);
    EXPECT_TRUE(keys == 384 || pieces_for(keys - 384) > 16);
  }
}

}  // namespace
}  // namespace warpsmith::attention
