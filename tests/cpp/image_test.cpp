#include "gpus.h"
#include "kernels/image/footprint.h"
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

TEST(ImageSelection, ComposesWhereManyImagesShareTheWeights) {
  const auto is_composed = [](int64_t images, Size to, const DeviceFacts& gpu) {
    ResampleArgs args = resizing(kBytes, {1080, 1920}, to, Filter::kLinear, images);
    args.camera = Camera();
    return select(args, gpu).plan().variant == ResampleVariant::kComposed;
  };
  EXPECT_TRUE(is_composed(32, {224, 224}, kHopper));
  EXPECT_FALSE(is_composed(8, {224, 224}, kHopper));
  EXPECT_FALSE(is_composed(32, {720, 1280}, kHopper));
  EXPECT_FALSE(is_composed(32, {32, 32}, kHopper));
  EXPECT_FALSE(is_composed(32, {224, 224}, kTuring));
}

// Else a tile would go tap by tap, which is right but slow.
TEST(ImageSelection, ComposedHasRoomForEveryOutputOfRealLenses) {
  const Camera barrel{1400, 0, 940, 1400, 560, {1080, 1920}, false, {-0.28, 0.09, 0.001, 0, -0.01}};
  const Camera pincushion{1900, 0, 960, 1900, 540, {1080, 1920}, false, {0.2, 0.05}};
  const Camera fisheye{600, 0, 955, 600, 548, {1080, 1920}, true, {-0.03, 0.01}};
  for (const Camera& camera : {barrel, pincushion, fisheye}) {
    for (const Size from : {Size{480, 640}, {720, 1280}, {1080, 1920}}) {
      for (const int side : {224, 299, 448}) {
        ResampleArgs args = resizing(kBytes, from, {side, side}, Filter::kLinear, 32);
        args.camera = camera;
        const auto selection = select(args, kHopper, ResampleVariant::kComposed);
        ASSERT_TRUE(selection) << selection.reason();
        const ResampleProblem& problem = selection.plan().problem;
        const Source& source = selection.plan().sources[0];
        // The rows and columns that it takes, from the start of a chunk.
        const auto extent = [&](int y, int x, int rows, int columns) {
          const Footprint part(problem.lens, problem.lens.zoom_for(source.frames),
                               source.down.span(y, rows), source.across.span(x, columns));
          const auto pixel = [](float place) { return static_cast<int>(std::floor(place)); };
          return Size{pixel(part.most.y) + 2 - pixel(part.least.y),
                      pixel(part.most.x) + 2 - (pixel(part.least.x) & -kChunkPixels)};
        };
        for (int i = 0; i < side * side; ++i) {
          const auto [y, x] = std::div(i, side);
          const Size box = extent(y, x, 1, 1);
          ASSERT_LE(box.height, problem.rows) << from.width << " to " << side;
          ASSERT_LE(box.width, kStepPixels) << from.width << " to " << side;
          if (y % kComposedRows != 0 || x % kBandOutputs != 0) continue;
          ASSERT_LE(extent(y, x, kComposedRows, kBandOutputs).width,
                    problem.steps_across * kStepPixels);
        }
      }
    }
  }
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
