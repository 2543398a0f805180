#include "kernels/convolution/convolution.h"

#include "gpus.h"

namespace warpsmith::convolution {
namespace {

Args layer(DType dtype, int64_t channels, int64_t groups, int64_t taps, int64_t stride,
           int64_t side = 56) {
  const int64_t size = output_size(side, taps, stride, taps / 2, 1);
  return {tensor(dtype, {4, channels, side, side}),
          tensor(dtype, {channels, channels / groups, taps, taps}),
          tensor(dtype, {4, channels, size, size}),
          nullptr,
          {stride, stride},
          {taps / 2, taps / 2},
          {1, 1},
          groups};
}

TEST(ConvolutionSelection, TakesEveryPassOnEveryGpu) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (int i = 0; i < 2 * 3 * 4 * 3 * 2; ++i) {
      const DType dtype = i % 2 == 0 ? DType::kFloat32 : DType::kBFloat16;
      const int64_t taps = std::array{1, 3, 7, 31}[i / 6 % 4];
      Args args = layer(dtype, 48, i / 72 == 0 ? 48 : 2, taps, std::array{1, 2, 40}[i / 24 % 3]);
      args.pass = static_cast<Pass>(i / 2 % 3);
      const auto selection = select(args, gpu);
      ASSERT_TRUE(selection) << selection.reason();
      ASSERT_GT(selection.plan().blocks, 0);
      ASSERT_LE(selection.plan().shared_bytes, gpu.shared_bytes_per_block);
    }
  }
}

TEST(ConvolutionSelection, LeavesAllButDepthwiseLayersToCudnn) {
  const auto is_ours = [](const Args& args) {
    return slower_than_cudnn(select(args, kHopper).plan(), kHopper) == nullptr;
  };
  EXPECT_TRUE(is_ours(layer(DType::kBFloat16, 96, 96, 7, 1)));
  EXPECT_TRUE(is_ours(layer(DType::kFloat32, 96, 96, 3, 2)));
  EXPECT_FALSE(is_ours(layer(DType::kBFloat16, 96, 1, 3, 1)));
  EXPECT_FALSE(is_ours(layer(DType::kBFloat16, 96, 96, 9, 1)));
  EXPECT_FALSE(is_ours(layer(DType::kBFloat16, 3, 3, 3, 1)));
}

TEST(ConvolutionSelection, KeepsBadlyFilledTilesOnlyIfThereAreFew) {
  for (const int64_t channels : {768, 8192}) {
    Args args = layer(DType::kBFloat16, channels, channels, 7, 1, 7);
    args.input.strides = args.output.strides = {49 * channels, 1, 7 * channels, channels};
    EXPECT_EQ(slower_than_cudnn(select(args, kHopper).plan(), kHopper) == nullptr, channels == 768);
  }
}

TEST(ConvolutionSelection, AnInputsGradientIsAConvolutionOfTheSpreadOutputs) {
  Args args = layer(DType::kBFloat16, 32, 32, 5, 2);
  args.pass = Pass::kInputGradient;
  const Problem problem = select(args, kHopper).plan().problem;
  EXPECT_TRUE(problem.spreads && problem.turns_filter);
  EXPECT_EQ(problem.output.height, 56);
  // Result 3 read input 4 with its first tap, which turned round is the last.
  EXPECT_EQ(problem.down.source(4, 4), 2 * 3);
}

TEST(ConvolutionSelection, RefusesWhatDoesNotFit) {
  Args args = layer(DType::kFloat32, 128, 1, 3, 1);
  EXPECT_STREQ(select(args, kHopper, Variant::kConstant).reason(), "the weight is above 48 KiB");
  args.padding.x = 0;
  EXPECT_STREQ(select(args, kHopper).reason(), "the output has the wrong size");
  args.groups = 3;
  EXPECT_FALSE(select(args, kHopper));
}

}  // namespace
}  // namespace warpsmith::convolution
