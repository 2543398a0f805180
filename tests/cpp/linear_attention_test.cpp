#include <set>

#include "gpus.h"
#include "kernels/linear_attention/delta_rule.h"
#include "kernels/linear_attention/gated_norm.h"

namespace warpsmith::linear_attention {
namespace {

Inputs inputs_for(DType dtype, int batch, int tokens, int64_t key_width = 128, int64_t group = 1) {
  const TensorView keys = tensor(dtype, {batch, tokens, 4, key_width});
  const TensorView gates = tensor(DType::kFloat32, {batch, tokens, 4 * group});
  return {keys,    keys,  tensor(dtype, {batch, tokens, 4 * group, 128}),
          gates,   gates, {batch, tokens},
          nullptr, 1,     true};
}

Variant chosen(const Inputs& inputs, const DeviceFacts& gpu) {
  const auto selection = select(Args{inputs}, gpu);
  EXPECT_TRUE(selection);
  EXPECT_EQ(selection.plan().variant,
            select(GradientArgs{inputs, inputs.value}, gpu).plan().variant);
  return selection.plan().variant;
}

TEST(DeltaRule, ChunksWhereTheTensorCoresCan) {
  const Inputs usual = inputs_for(DType::kBFloat16, 2, 8192);
  EXPECT_EQ(chosen(usual, kHopper), Variant::kWgmma);
  for (const DeviceFacts& gpu : {kAmpere, kAda, kBlackwell, kRtx5090})
    EXPECT_EQ(chosen(usual, gpu), Variant::kChunked);
  EXPECT_EQ(chosen(inputs_for(DType::kFloat16, 2, 8192), kTuring), Variant::kRecurrent);
  for (const Inputs& other :
       {inputs_for(DType::kFloat32, 2, 8192), inputs_for(DType::kBFloat16, 64, 1),
        inputs_for(DType::kBFloat16, 2, 8192, 256), inputs_for(DType::kBFloat16, 2, 8192, 100)})
    EXPECT_EQ(chosen(other, kHopper), Variant::kRecurrent);
  EXPECT_FALSE(select(Args{inputs_for(DType::kBFloat16, 2, 64, 264)}, kHopper));
  EXPECT_FALSE(select(Args{usual}, kAda, Variant::kWgmma));
}

TEST(DeltaRule, TheStagesFitEachGpu) {
  for (const DeviceFacts& gpu : {kAmpere, kAda, kHopper, kBlackwell}) {
    const Plan plan = select(Args{inputs_for(DType::kBFloat16, 1, 4096)}, gpu).plan();
    EXPECT_GE(plan.stages, 1);
    EXPECT_LE(plan.stages * stage_bytes(true), gpu.shared_bytes_per_block);
    EXPECT_LE(plan.replay_stages * stage_bytes(false), gpu.shared_bytes_per_block);
  }
}

TEST(DeltaRule, ManySequencesAreChunkedSooner) {
  EXPECT_EQ(chosen(inputs_for(DType::kBFloat16, 1, 16), kHopper), Variant::kRecurrent);
  EXPECT_EQ(chosen(inputs_for(DType::kBFloat16, 128, 4), kHopper), Variant::kRecurrent);
  EXPECT_EQ(chosen(inputs_for(DType::kBFloat16, 128, 16), kHopper), Variant::kWgmma);
}

TEST(DeltaRule, FewScansHaveAnSmEach) {
  const Inputs inputs = inputs_for(DType::kBFloat16, 16, 4096);
  const Plan plan = select(GradientArgs{inputs, inputs.value}, kHopper).plan();
  EXPECT_GT(2 * plan.stages * stage_bytes(true), kHopper.shared_bytes_per_sm);
  EXPECT_GT(2 * plan.replay_stages * stage_bytes(false), kHopper.shared_bytes_per_sm);
}

TEST(DeltaRule, KeptRecordsLeaveTheWorkspace) {
  Inputs inputs = inputs_for(DType::kBFloat16, 2, 8192);
  const size_t bytes = record_bytes(inputs, kHopper);
  const Plan without = select(GradientArgs{inputs, inputs.value}, kHopper).plan();
  inputs.records = &inputs;
  const Plan with = select(GradientArgs{inputs, inputs.value}, kHopper).plan();
  EXPECT_TRUE(bytes > 0 && with.is_prepared && !without.is_prepared);
  EXPECT_EQ(with.workspace_bytes + bytes, without.workspace_bytes);
  for (const DType other : {DType::kFloat16, DType::kFloat32})
    EXPECT_EQ(record_bytes(inputs_for(other, 2, 8192), kHopper), 0);
}

TEST(DeltaRule, TheWorkspaceIsAFewTimesTheValues) {
  const Inputs inputs = inputs_for(DType::kBFloat16, 2, 8192);
  const double values = 2.0 * static_cast<double>(inputs.value.count());
  EXPECT_LT(select(Args{inputs}, kHopper).plan().workspace_bytes, 1.2 * values);
  EXPECT_LT(select(GradientArgs{inputs, inputs.value}, kHopper).plan().workspace_bytes,
            6.2 * values);
  EXPECT_EQ(select(Args{inputs}, kHopper, Variant::kRecurrent).plan().workspace_bytes, 0);
}

TEST(Sequences, EachPieceHasANumberOfItsOwn) {
  const int bounds[] = {70, 70, 134, 135, 135, 400, 448, 450};
  for (const Sequences& sequences :
       {Sequences{7, 600, bounds}, Sequences{3, 129}, Sequences{2, 0}}) {
    std::set<std::pair<int, int>> met;
    for (int index = 0; index < sequences.pieces(kChunk); ++index) {
      const Piece piece = sequences.piece(index, kChunk);
      EXPECT_EQ(sequences.first_piece(piece.sequence, kChunk) + piece.number, index);
      met.emplace(piece.sequence, piece.number);
    }
    for (int i = 0; i < sequences.count; ++i) {
      for (int number = 0; number == 0 || number * kChunk < sequences.span(i).length; ++number)
        EXPECT_EQ(met.count({i, number}), 1);
    }
  }
}

TEST(Sequences, BadBoundsAndSlotsStayInRange) {
  const int bounds[] = {-9, 500, 20, INT32_MAX, 90};
  const int64_t slots[] = {-1, 3, 4, -2};
  const Sequences sequences{4, 100, bounds, slots, true, 4};
  for (int i = 0; i < sequences.count; ++i) {
    const Span span = sequences.span(i);
    EXPECT_TRUE(span.first >= 0 && span.length >= 0 && span.first + span.length <= 100);
    EXPECT_LE(sequences.first_piece(i, kChunk) + ceil_div(span.length, kChunk),
              sequences.pieces(kChunk));
    EXPECT_EQ(sequences.state_of(i), i < 2 ? slots[i] : kBadSlot);
  }
}

TEST(GatedNorm, ATeamCoversItsRow) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& matrix) {
    const int64_t width = matrix.sizes[1];
    const auto selection = select(NormArgs{matrix, matrix, tensor(matrix.dtype, {width})}, gpu);
    EXPECT_TRUE(selection || width > kWidestTeam);
    if (!selection) return;
    const NormPlan& plan = selection.plan();
    const int pack = plan.variant == Packs::kScalar ? 1 : vector_width(matrix.dtype);
    EXPECT_GE(int64_t{plan.problem.team} * pack, width);
    EXPECT_GE(plan.blocks * (plan.threads / plan.problem.team), plan.problem.teams);
    EXPECT_TRUE(plan.problem.teams > 0 && plan.threads % kWarpSize == 0);
  });
}

}  // namespace
}  // namespace warpsmith::linear_attention
