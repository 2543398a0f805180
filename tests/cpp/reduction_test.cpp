#include "gpus.h"
#include "kernels/reduction/launchers.h"

namespace warpsmith::reduction {
namespace {

Selection<Plan> sum_over(const TensorView& input, std::initializer_list<int> dims,
                         const DeviceFacts& gpu = kHopper) {
  Dims sizes = input.sizes;
  for (const int dim : dims) sizes[dim] = 1;
  return select({Function::kSum, input, tensor(input.dtype, sizes)}, gpu);
}

TEST(ReductionSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& input) {
    for (const auto& selection :
         {sum_over(input, {0}, gpu), sum_over(input, {1}, gpu), sum_over(input, {0, 1}, gpu)}) {
      ASSERT_TRUE(selection) << selection.reason();
      const Pass& pass = selection.plan().first;
      EXPECT_EQ(selection.plan().variant, Variant::kVectorized) << "atomics are not repeatable";
      EXPECT_GT(pass.threads, 0);
      EXPECT_LE(pass.threads, kMaxThreads);
      EXPECT_LE(selection.plan().workspace_bytes, input.count() / 16 + 64);
      if (pass.kernel == Kernel::kStaged) {
        EXPECT_LE(pass.slabs.staging_bytes(size_of(input.dtype)), gpu.shared_bytes_per_block);
      } else if (pass.kernel != Kernel::kShortRows) {
        EXPECT_GE(pass.problem.pieces.value() * pass.problem.piece_length, pass.problem.length);
        EXPECT_LT(pass.problem.piece_length, INT32_MAX);
      }
    }
  });
}

TEST(ReductionSelection, FollowsTheLayout) {
  const auto kernel = [](const TensorView& input, int dim) {
    return sum_over(input, {dim}).plan().first.kernel;
  };
  const TensorView matrix = tensor(DType::kBFloat16, {4096, 4096});
  EXPECT_EQ(kernel(matrix, 1), Kernel::kRows);
  EXPECT_EQ(kernel(matrix, 0), Kernel::kColumns);
  EXPECT_EQ(kernel(swapped(matrix, 0, 1), 0), Kernel::kRows);
  EXPECT_EQ(kernel(tensor(DType::kBFloat16, {4096, 16}), 1), Kernel::kShortRows);
  EXPECT_EQ(kernel(tensor(DType::kBFloat16, {4096, 3}), 1), Kernel::kStaged);
}

TEST(ReductionSelection, SpreadsOneLongRowOverTheGpu) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    const auto selection = sum_over(tensor(DType::kFloat32, {1 << 28}), {0}, gpu);
    EXPECT_GE(selection.plan().first.problem.pieces.value(), 2 * gpu.sm_count);
  }
}

TEST(ReductionSelection, TakesDimensionsThatLieApartInTwoPasses) {
  EXPECT_TRUE(sum_over(tensor(DType::kFloat16, {256, 512, 7, 7}), {0, 2, 3}).plan().second);
}

TEST(ReductionSelection, AnEmptyRowHasNoMaximum) {
  const TensorView input = tensor(DType::kFloat32, {3, 0});
  EXPECT_TRUE(sum_over(input, {1}));
  EXPECT_FALSE(select({Function::kMax, input, tensor(input.dtype, {3, 1})}, kHopper));
}

}  // namespace
}  // namespace warpsmith::reduction
