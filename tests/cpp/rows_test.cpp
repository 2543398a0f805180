// The families on kernels/rows: the norms and the losses.
#include "gpus.h"
#include "kernels/cross_entropy/launchers.h"
#include "kernels/norm/launchers.h"

namespace warpsmith {
namespace {

void expect_covers(const rows::Shape& shape, const rows::Problem& problem, DType dtype,
                   const DeviceFacts& gpu) {
  EXPECT_EQ(shape.threads % kWarpSize, 0);
  EXPECT_LE(shape.threads, rows::kMaxThreads);
  EXPECT_LE(shape.shared_bytes, gpu.shared_bytes_per_block - rows::kSharedMargin);
  EXPECT_GE(problem.pieces.value() * problem.piece_length, problem.width);
  EXPECT_TRUE(shape.kernel != rows::Kernel::kCluster || gpu.has_hopper_kernels);
  if (shape.kernel == rows::Kernel::kRegisters) {
    const bool may_stretch = shape.even_rows && problem.inputs[1].data == nullptr;
    EXPECT_LE(shape.packs_per_thread, may_stretch ? rows::kStretchedPacks : rows::kPacksPerThread);
    EXPECT_GE(shape.team * shape.packs_per_thread, problem.width / vector_width(dtype));
    EXPECT_GE(shape.team, problem.width % vector_width(dtype));
  }
}

norm::GradientArgs gradient_of(const TensorView& input) {
  norm::GradientArgs args{true, {input, input}, tensor(input.dtype, input.sizes)};
  args.of_weight.data = input.data;
  return args;
}

void expect_persistent_fits(const norm::GradientPlan& plan, const DeviceFacts& gpu) {
  const ColumnBlock& block = plan.problem.block;
  EXPECT_EQ(plan.threads % kWarpSize, 0);
  EXPECT_LE(plan.threads, norm::kPersistentThreads);
  EXPECT_LE(plan.packs_per_thread, norm::kPersistentPacks);
  EXPECT_GE(block.across * plan.packs_per_thread * vector_width(plan.dtype), plan.problem.width);
  EXPECT_GE(plan.problem.stages, 2);
  EXPECT_LE(plan.shared_bytes, gpu.shared_bytes_per_block - rows::kSharedMargin);
  EXPECT_LE(plan.problem.parts, gpu.sm_count);
}

TEST(NormSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& input) {
    const auto forward = select(norm::Args{true, {input}, tensor(input.dtype, input.sizes)}, gpu);
    const auto backward = select(gradient_of(input), gpu);
    if (input.sizes[1] > rows::kWidest) {
      EXPECT_FALSE(forward || backward);
      return;
    }
    ASSERT_TRUE(forward && backward);
    expect_covers(forward.plan(), forward.plan().problem, input.dtype, gpu);

    const norm::GradientPlan& plan = backward.plan();
    const ColumnBlock& block = plan.problem.block;
    EXPECT_GE(plan.workspace_bytes, 2 * sizeof(float) * plan.problem.parts * input.sizes[1]);
    EXPECT_GT(plan.problem.parts, 0);
    EXPECT_EQ(block.line_of(block.threads() - 1), block.down - 1);
    EXPECT_EQ(block.column_of(block.threads() - 1), block.across - 1);
    if (plan.variant == norm::GradientKernel::kPersistent) return expect_persistent_fits(plan, gpu);
    EXPECT_LE(block.threads(), norm::kColumnThreads);
    expect_covers(plan, plan.problem, input.dtype, gpu);
  });
}

TEST(NormSelection, StretchesWhereThatHalvesTheTeam) {
  const auto shape_of = [](int64_t width) {
    const TensorView input = tensor(DType::kBFloat16, {65536, width});
    const norm::Plan plan = select(norm::Args{true, {input}, input}, kHopper).plan();
    return std::pair(plan.team, plan.packs_per_thread);
  };
  EXPECT_EQ(shape_of(520), std::pair(16, 5));
  EXPECT_EQ(shape_of(768), std::pair(32, 3));
  EXPECT_EQ(shape_of(1280), std::pair(32, 5));
}

TEST(NormSelection, SweepsOnceWhereParametersWantGradientsAndRowsAreVectors) {
  const auto is_persistent = [](const norm::GradientArgs& args, const DeviceFacts& gpu) {
    return select(args, gpu).plan().variant == norm::GradientKernel::kPersistent;
  };
  const auto of_width = [](int64_t width) {
    return gradient_of(tensor(DType::kBFloat16, {4096, width}));
  };
  for (const DeviceFacts& gpu : kEveryGpu) {
    EXPECT_TRUE(is_persistent(of_width(4096), gpu));
    EXPECT_FALSE(is_persistent(of_width(4097), gpu));
    EXPECT_FALSE(is_persistent(of_width(32768), gpu));
  }
  EXPECT_TRUE(is_persistent(of_width(16384), kHopper));
  EXPECT_FALSE(is_persistent(of_width(16384), kAda));
  norm::GradientArgs frozen = of_width(4096);
  frozen.of_weight = {};
  EXPECT_FALSE(is_persistent(frozen, kHopper));
}

TEST(NormSelection, RefusesWhatItWouldGetWrong) {
  const TensorView x = tensor(DType::kFloat16, {4, 8});
  EXPECT_FALSE(select(norm::Args{false, {x, x}, x}, kHopper));
  EXPECT_FALSE(select(norm::Args{false, {x}, x, {}, {x.data}}, kHopper));
  EXPECT_FALSE(select(norm::Args{false, {x}, tensor(DType::kFloat16, {4, 8}, 2)}, kHopper));
  EXPECT_FALSE(select(norm::Args{false, {x}, tensor(DType::kFloat32, {4, 8})}, kHopper));
}

using cross_entropy::Function;

cross_entropy::Args loss_of(Function function, const TensorView& logits) {
  return {{}, function, {logits}, logits};
}

TEST(LossSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& logits) {
    if (logits.sizes[1] > rows::kWidest) return;
    for (const Function function : {Function::kLoss, Function::kGradient, Function::kBoth}) {
      const auto selection = select(loss_of(function, logits), gpu);
      ASSERT_TRUE(selection) << selection.reason();
      const cross_entropy::Plan& plan = selection.plan();
      if (plan.variant == cross_entropy::Variant::kColumns) {
        EXPECT_EQ(plan.problem.block.threads(), cross_entropy::kColumnThreads);
      } else {
        expect_covers(plan, plan.problem, logits.dtype, gpu);
        EXPECT_TRUE(function == Function::kBoth || plan.kernel != rows::Kernel::kShared);
      }
    }
  });
}

TEST(LossSelection, FollowsTheLayout) {
  using cross_entropy::Variant;
  const auto chosen = [](const TensorView& logits) {
    return select(loss_of(Function::kLoss, logits), kHopper).plan().variant;
  };
  EXPECT_EQ(chosen(tensor(DType::kBFloat16, {4096, 10})), Variant::kStaged);
  EXPECT_EQ(chosen(tensor(DType::kBFloat16, {4096, 10}, 2)), Variant::kColumns);
  EXPECT_EQ(chosen(tensor(DType::kBFloat16, {4096, 1000})), Variant::kRegisters);
  EXPECT_EQ(chosen(tensor(DType::kBFloat16, {4096, 50257})), Variant::kSplit);
  EXPECT_EQ(chosen(swapped(tensor(DType::kBFloat16, {8, 150, 4096}), 1, 2)), Variant::kColumns);
}

}  // namespace
}  // namespace warpsmith
