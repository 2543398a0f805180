#include "gpus.h"
#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {
namespace {

Args forward(const TensorView& input, int dim) {
  return {Function::kSoftmax, {input}, tensor(input.dtype, input.sizes), dim};
}

void expect_launchable(const Plan& plan, const DeviceFacts& gpu) {
  const Problem& problem = plan.problem;
  EXPECT_GT(plan.threads, 0);
  EXPECT_LE(plan.threads, kMaxThreads);
  EXPECT_LE(plan.shared_bytes, gpu.shared_bytes_per_block);
  if (plan.variant == Variant::kRegisters) {
    EXPECT_LE(plan.packs_per_thread, 4);
    EXPECT_GE(plan.team * plan.packs_per_thread, problem.width / pack_width(plan));
  } else if (plan.variant == Variant::kCluster) {
    EXPECT_TRUE(gpu.has_hopper_kernels);
    EXPECT_LE(problem.pieces.value(), gpu.cluster_blocks);
  }
  if (problem.piece_length != 0) {
    EXPECT_GE(problem.pieces.value() * problem.piece_length, problem.width);
    EXPECT_LT(problem.piece_length, INT32_MAX);
  }
}

TEST(SoftmaxSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& input) {
    const Args backward{
        Function::kSoftmaxBackward, {input, input}, tensor(DType::kBFloat16, input.sizes), 1};
    for (const Args& args : {forward(input, 0), forward(input, 1), backward}) {
      const auto fastest = select(args, gpu);
      ASSERT_TRUE(fastest) << fastest.reason();
      EXPECT_GT(fastest.plan().variant, Variant::kOnline);
      expect_launchable(fastest.plan(), gpu);
      for (const char* name : kVariants.names) {
        if (const auto forced = select(args, gpu, kVariants.find(name)))
          expect_launchable(forced.plan(), gpu);
      }
    }
  });
}

TEST(SoftmaxSelection, HoldsARowAsCloseAsItFits) {
  const auto chosen = [](int64_t width, const DeviceFacts& gpu) {
    return select(forward(tensor(DType::kBFloat16, {4096, width}), 1), gpu).plan().variant;
  };
  for (const DeviceFacts& gpu : kEveryGpu) {
    EXPECT_EQ(chosen(1024, gpu), Variant::kRegisters);
    EXPECT_EQ(chosen(12000, gpu), Variant::kShared);
    EXPECT_EQ(chosen(131072, gpu), gpu.has_hopper_kernels ? Variant::kCluster : Variant::kSplit);
    EXPECT_EQ(chosen(1 << 24, gpu), Variant::kSplit);
  }
  EXPECT_EQ(chosen(60000, kAmpere), Variant::kShared);
  EXPECT_EQ(chosen(60000, kAda), Variant::kSplit);
}

TEST(SoftmaxSelection, AShareOfAGpuGetsTheClustersThatItHolds) {
  for (const int blocks : {1, 2, 8}) {
    DeviceFacts share = kHopper;
    share.cluster_blocks = blocks;
    for (const int64_t width : {1 << 17, 1 << 18, 1 << 20}) {
      const auto selection = select(forward(tensor(DType::kFloat32, {4, width}), 1), share);
      ASSERT_TRUE(selection) << selection.reason();
      expect_launchable(selection.plan(), share);
    }
  }
}

TEST(SoftmaxSelection, SaysWhyAVariantDoesNotFit) {
  const Args args = forward(tensor(DType::kFloat32, {8, 1 << 16}), 1);
  EXPECT_STREQ(select(args, kAda, Variant::kShared).reason(),
               "the row does not fit in shared memory");
  EXPECT_FALSE(select(args, kBlackwell, Variant::kCluster));
}

}  // namespace
}  // namespace warpsmith::softmax
