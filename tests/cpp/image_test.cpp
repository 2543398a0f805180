#include "gpus.h"
#include "kernels/image/launchers.h"

namespace warpsmith::image {
namespace {

ResampleArgs resizing(DType dtype, Size from, Size to, Filter filter, int64_t images = 8) {
  return {{{tensor(dtype, {images, from.height, from.width, 3})}},
          tensor(dtype, {images, to.height, to.width, 3}),
          {to},
          filter};
}

// Of every run of `count` outputs, the longest span.
int longest_span(const Axis& axis, int count) {
  int longest = 0;
  for (int first = 0; first < axis.resized; first += count)
    longest = larger(longest, axis.span(first, smaller(count, axis.resized - first)).count);
  return longest;
}

void expect_room_for_every_tile(const ResamplePlan& plan, const DeviceFacts& gpu) {
  const ResampleProblem& problem = plan.problem;
  const Source& source = plan.sources[0];
  EXPECT_LE(plan.shared_bytes, gpu.shared_bytes_per_block);
  if (plan.variant == ResampleVariant::kColumns) {
    EXPECT_LE(longest_span(source.across, problem.tiles.width), kThreads);
    EXPECT_LE(longest_span(source.across, 1), problem.taps_across);
    EXPECT_LE(longest_span(source.down, 1), problem.taps_down);
  } else if (plan.variant == ResampleVariant::kBanded) {
    EXPECT_LE(longest_span(source.across, problem.tiles.width) + 3, problem.columns);
    EXPECT_LE(longest_span(source.down, problem.tiles.height), problem.rows);
    EXPECT_LE(longest_span(source.across, kBandOutputs) + 3, problem.steps_across * kStepTaps);
    EXPECT_LE(longest_span(source.down, kBandOutputs) + 3, problem.steps_down * kStepTaps);
  }
}

TEST(ImageSelection, TakesAnyRatioOnEveryGpu) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const int64_t from : {1, 7, 224, 1080, 4001, 60000}) {
      for (const int64_t to : {1, 9, 224, 1333}) {
        for (int i = 0; i < 12; ++i) {
          const auto filter = static_cast<Filter>(i / 2);
          const DType dtype = i % 2 == 0 ? kBytes : DType::kFloat32;
          const auto selection =
              select(resizing(dtype, {from, from + 5}, {to + 1, to}, filter), gpu);
          ASSERT_TRUE(selection) << selection.reason();
          expect_room_for_every_tile(selection.plan(), gpu);
        }
      }
    }
  }
}

TEST(ImageSelection, ChoosesByDtypeFilterAndLens) {
  const auto chosen = [](DType dtype, Filter filter, std::optional<Camera> camera = {}) {
    ResampleArgs args = resizing(dtype, {1080, 1920}, {224, 224}, filter);
    args.camera = camera;
    return select(args, kHopper).plan().variant;
  };
  EXPECT_EQ(chosen(kBytes, Filter::kLinear), ResampleVariant::kBanded);
  EXPECT_EQ(chosen(DType::kFloat16, Filter::kCubic), ResampleVariant::kColumns);
  EXPECT_EQ(chosen(kBytes, Filter::kSharpLinear), ResampleVariant::kDirect);
  EXPECT_EQ(chosen(kBytes, Filter::kLinear, Camera()), ResampleVariant::kColumns);
  EXPECT_EQ(chosen(kBytes, Filter::kCubic, Camera()), ResampleVariant::kBanded);
}

TEST(ImageSelection, WordsNeedAlignedRows) {
  for (const int offset : {0, 1}) {
    const WarpArgs args{tensor(kBytes, {2, 8, 8, 3}, offset), tensor(kBytes, {2, 8, 8, 3}),
                        Camera()};
    EXPECT_EQ(select(args, kHopper).plan().variant,
              offset == 0 ? WarpVariant::kWords : WarpVariant::kExact);
  }
}

TEST(ImageFraming, RoundsAsTorchvision) {
  const auto start = [](Size source, const Framing& framing) {
    const Placement placement = place(source, framing);
    return std::array{placement.top, placement.left};
  };
  EXPECT_EQ(place({427, 640}, {{256, 0}}).resized.width, 383);
  EXPECT_EQ(start({10, 10}, {{9, 11}, Size{4, 4}}), (std::array<int64_t, 2>{2, 4}));
  EXPECT_EQ(start({10, 10}, {{4, 4}, Size{9, 4}}), (std::array<int64_t, 2>{-2, 0}));
  EXPECT_EQ(start({60, 200}, {{50, 0}, std::nullopt, 114}), (std::array<int64_t, 2>{-17, 0}));
}

}  // namespace
}  // namespace warpsmith::image
