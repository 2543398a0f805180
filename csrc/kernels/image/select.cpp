#include "kernels/image/footprint.h"
#include "kernels/image/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {
namespace {

using Variant = ResampleVariant;

constexpr Refusal kNotAntialiased{"it is for antialiased filters"};
constexpr Refusal kWindowTooLarge{"the image shrinks too much for a tile to hold a window"};
// From here on, a warp shares a pixel of kDirect.
constexpr int64_t kManyTaps = 4096;
// kComposed's weights cost as much as two of kColumns' passes over the images.
constexpr int64_t kImagesForComposed = 2 * kLensImages + 1;

const char* complaint_about(const ResampleArgs& args) {
  if (args.inputs.empty()) return "there are no images";
  if (const char* complaint = complaint_about_output(args.output)) return complaint;
  const Framing& framing = args.framing;
  const Size crop = framing.crop.value_or(Size{1, 1});
  if (std::min({framing.size.height, framing.size.width + 1, crop.height, crop.width}) < 1 ||
      std::max({framing.size.height, framing.size.width, crop.height, crop.width}) > kLargestSide) {
    return "a size is below 1 or above 2^24";
  }
  int64_t images = 0;
  for (const Input& input : args.inputs) {
    if (const char* complaint = complaint_about(input)) return complaint;
    const Dims& sizes = input.pixels.sizes;
    if (input.pixels.dtype != args.inputs[0].pixels.dtype ||
        input.chroma.has_value() != args.inputs[0].chroma.has_value() ||
        (args.inputs.size() > 1 && sizes[0] != 1)) {
      return "the images of a list are not single ones of the same dtype and format";
    }
    const Placement placement = place({sizes[1], sizes[2]}, framing);
    if (larger(placement.resized.height, placement.resized.width) > kLargestSide)
      return "a resized side is above 2^24";
    if (placement.output.height != args.output.sizes[1] ||
        placement.output.width != args.output.sizes[2]) {
      return "an image would not come out at the output's size";
    }
    if (args.output.sizes[3] == 4 && sizes[3] != 4) return "an image has no fourth channel";
    if (args.output.sizes[3] == 1 && (sizes[3] != 1 || input.chroma)) return "an image is not grey";
    images += sizes[0];
  }
  if (args.is_bgr && args.output.sizes[3] != 3) return "BGR needs an output of three channels";
  return images == args.output.sizes[0] ? nullptr : "the output has another number of images";
}

Source source_of(const Input& input, const ResampleArgs& args) {
  const Frames frames = frames_of(input);
  const Placement placement = place({frames.height, frames.width}, args.framing);
  const auto axis = [&](int size, int64_t resized, int64_t offset) {
    return Axis{size / static_cast<double>(resized), size, static_cast<int>(resized),
                static_cast<int>(offset), args.filter};
  };
  return {frames, axis(frames.height, placement.resized.height, placement.top),
          axis(frames.width, placement.resized.width, placement.left)};
}

// BGR is written with its channels in reverse, so that no kernel needs to know of it.
Target normalising_target(const ResampleArgs& args) {
  Target target = target_of(args.output);
  for (int c = 0; c < target.channels; ++c) {
    target.scale[c] = args.scale[args.is_bgr ? 2 - c : c];
    target.shift[c] = args.shift[args.is_bgr ? 2 - c : c];
  }
  if (args.is_bgr) {
    target.data = static_cast<char*>(target.data) + 2 * target.strides[3] * size_of(target.dtype);
    target.strides[3] = -target.strides[3];
  }
  return target;
}

// An axis that reaches at least as far as that of any source.
Axis widest(const std::vector<Source>& sources, Axis Source::* which) {
  Axis axis = sources[0].*which;
  for (const Source& source : sources) {
    axis.scale = larger(axis.scale, (source.*which).scale);
    axis.size = larger(axis.size, (source.*which).size);
  }
  return axis;
}

// The largest footprint of one output, or of a tile, at 25 places.
Point widest_footprint(const Lens& lens, const Source& source, const Target& target, Size outputs) {
  const auto spans = [](const Axis& axis, int size, int64_t count) {
    // Windows are cut short at the image's edge, so each is given the full length.
    const int reach = axis.reach(static_cast<int>(count)) - 1;
    const Span all = axis.span(0, size);
    std::array<Span, 5> places{};
    for (int i = 0; i < 5; ++i) places[i] = {all.first + (all.count - reach) * i / 4, reach};
    return places;
  };
  const Zoom zoom = lens.zoom_for(source.frames);
  Point widest{0, 0};
  for (const Span down : spans(source.down, target.height, outputs.height)) {
    for (const Span across : spans(source.across, target.width, outputs.width)) {
      const Footprint footprint(lens, zoom, down, across);
      widest = {larger(widest.x, footprint.most.x - footprint.least.x),
                larger(widest.y, footprint.most.y - footprint.least.y)};
    }
  }
  return widest;
}

// On an H200 it then took 0.60 to 0.69 of kColumns' time for 32 images. With 9 source pixels to an
// output it was no faster, and with 24 tiles it was slower.
bool pays_to_compose(const ResamplePlan& plan, const DeviceFacts& facts) {
  const Source& source = plan.sources[0];
  return source.down.scale * source.across.scale >= 12 &&
         plan.problem.tiles.count >= facts.sm_count &&
         3 * (plan.shared_bytes + 1024) <= facts.shared_bytes_per_sm;
}

class Planner {
 public:
  Planner(const ResampleArgs& args, const DeviceFacts& facts) : args_(args), facts_(facts) {
    plan_.dtype = args.inputs[0].pixels.dtype;
    plan_.has_lens = args.camera.has_value();
    for (const Input& input : args.inputs) plan_.sources.push_back(source_of(input, args));
    plan_.samples_words = plan_.has_lens && every_source([](const Source& source) {
                            return can_sample_words(source.frames);
                          });
    down_ = widest(plan_.sources, &Source::down);
    across_ = widest(plan_.sources, &Source::across);
    plan_.problem = {normalising_target(args), args.output.sizes[0],
                     args.framing.letterbox.value_or(0),
                     args.camera ? Lens::of(*args.camera) : Lens(), matrix_of(args.colours)};
    plan_.problem.taps_down = down_.reach(1);
    plan_.problem.taps_across = across_.reach(1);
  }

  Selection<ResamplePlan> plan(Variant variant) const {
    ResamplePlan plan = plan_;
    plan.variant = variant;
    const std::optional<Refusal> refusal = variant == Variant::kComposed  ? fit_composed(plan)
                                           : variant == Variant::kBanded  ? fit_banded(plan)
                                           : variant == Variant::kColumns ? fit_columns(plan)
                                                                          : fit_direct(plan);
    if (refusal) return *refusal;
    if (plan.problem.tiles.count > kMaxBlocks) return kTooManyBlocks;
    return plan;
  }

 private:
  template <class Test>
  bool every_source(Test test) const {
    return std::all_of(plan_.sources.begin(), plan_.sources.end(), test);
  }

  std::optional<Refusal> fit_direct(ResamplePlan& plan) const {
    const bool shares = int64_t{down_.reach(1)} * across_.reach(1) >= kManyTaps;
    // With few taps, a thread takes several rows if the GPU is still filled twice over.
    const int64_t waves = args_.output.count() / args_.output.sizes[3] / facts_.resident_threads();
    const bool has_few_taps =
        args_.filter == Filter::kNearest || args_.filter == Filter::kSharpLinear;
    const int64_t rows = has_few_taps ? std::clamp<int64_t>(waves / 2, 1, 8) : 1;
    plan.problem.tiles = Tiles::of(args_.output, 1, rows * kWarps, shares ? 1 : kWarpSize);
    return {};
  }

  std::optional<Refusal> fit_columns(ResamplePlan& plan) const {
    if (!is_antialiased(args_.filter)) return kNotAntialiased;
    if (plan.dtype == kBytes && args_.filter == Filter::kCubic)
      return Refusal{"it filters downwards first, and Pillow clamps bytes after filtering across"};
    if (!every_source([](const Source& source) { return source.down.scale >= 1; }))
      return Refusal{"an image grows taller, so that too many windows are open at once"};
    if (across_.reach(1) > kThreads || down_.reach(1) > 4 * kThreads) return kWindowTooLarge;

    ResampleProblem& problem = plan.problem;
    const bool shares_lens = plan.samples_words && plan.sources.size() == 1;
    const int images = !shares_lens                    ? 1
                       : problem.images >= kLensImages ? kLensImages
                       : problem.images >= 4           ? 4
                                                       : 1;
    int width = smaller(problem.target.width, kThreads);
    while (across_.reach(width) > kThreads) --width;
    // Tiles overlap by a window, so they are as tall as two waves of blocks allow. On an H100,
    // half or twice that height took 5% longer.
    const int64_t strips = Tiles::of(args_.output, images, kLargestSide, width).count;
    const int64_t wanted = int64_t{facts_.sm_count} * (images > 1 ? 4 : 16);
    const int64_t down = larger<int64_t>(wanted / larger<int64_t>(strips, 1), 1);
    int64_t height = std::clamp<int64_t>(ceil_div(problem.target.height, down), 2, 32);
    for (; height > 0; height /= 2) {
      problem.tiles = Tiles::of(args_.output, images, height, width);
      plan.shared_bytes = ColumnsLayout(problem).bytes;
      if (plan.shared_bytes <= facts_.shared_bytes_per_block) return {};
    }
    return kWindowTooLarge;
  }

  bool writes_words() const {
    const Target& target = plan_.problem.target;
    const auto is = [](float wanted) { return [=](float value) { return value == wanted; }; };
    return target.channels == 3 && frames_of({args_.output}).has_words && !args_.is_bgr &&
           !args_.framing.crop && !args_.framing.letterbox &&
           std::all_of(args_.scale.begin(), args_.scale.end(), is(1)) &&
           std::all_of(args_.shift.begin(), args_.shift.end(), is(0));
  }

  std::optional<Refusal> fit_banded(ResamplePlan& plan) const {
    if (!is_antialiased(args_.filter)) return kNotAntialiased;
    if (plan.dtype != kBytes) return Refusal{"it is for uint8"};
    if (larger(down_.reach(1), across_.reach(1)) > kManyTaps) return kWindowTooLarge;
    ResampleProblem problem = plan.problem;
    for (const Source& source : plan.sources) {
      const Frames& frames = source.frames;
      const bool keeps_channels = !plan.has_lens && (frames.is_packed || frames.has_words);
      problem.pixel_bytes = larger(problem.pixel_bytes, keeps_channels ? int{frames.channels} : 4);
    }
    problem.writes_words = writes_words();
    // Spans and bands begin up to 3 pixels early, on a word.
    problem.steps_down = static_cast<int>(ceil_div(down_.reach(kBandOutputs) + 3, kStepTaps));
    problem.steps_across = static_cast<int>(ceil_div(across_.reach(kBandOutputs) + 3, kStepTaps));
    // Large tiles overlap less. But it takes four blocks an SM to hide each other's waits, and a
    // tile of under 32 columns leaves warps idle.
    constexpr std::array<Size, 12> kTiles{{{64, 128},
                                           {48, 128},
                                           {64, 64},
                                           {48, 64},
                                           {64, 32},
                                           {48, 32},
                                           {32, 32},
                                           {24, 32},
                                           {16, 32},
                                           {8, 32},
                                           {8, 16},
                                           {8, 8}}};
    for (const auto [height, width] : kTiles) {
      problem.tiles = Tiles::of(args_.output, 1, height, width);
      problem.rows = down_.reach(problem.tiles.height);
      problem.columns = across_.reach(problem.tiles.width) + 3;
      const int bytes = BandedLayout(problem).bytes;
      const bool fills_gpu = 4 * (bytes + 1024) <= facts_.shared_bytes_per_sm &&
                             problem.tiles.count >= int64_t{4} * facts_.sm_count;
      if (bytes > facts_.shared_bytes_per_block || (height > kBandOutputs && !fills_gpu)) continue;
      plan.problem = problem;
      plan.shared_bytes = bytes;
      return {};
    }
    return kWindowTooLarge;
  }

  std::optional<Refusal> fit_composed(ResamplePlan& plan) const {
    ResampleProblem& problem = plan.problem;
    if (!plan.has_lens || args_.filter != Filter::kLinear)
      return Refusal{"it is for a camera and the antialiased bilinear filter"};
    const Source& source = plan.sources[0];
    const Frames& frames = source.frames;
    if (plan.sources.size() > 1 || problem.images < kComposedImages)
      return Refusal{"it needs a batch of 8 images or more"};
    if (!plan.samples_words || frames.width % kVectorBytes != 0 ||
        (reinterpret_cast<uintptr_t>(frames.data) | frames.strides[0] | frames.strides[1]) %
                kVectorBytes !=
            0) {
      return Refusal{"it needs uint8 RGB in aligned rows of a multiple of 16 pixels"};
    }
    if (larger(frames.height, frames.width) > INT16_MAX) return Refusal{"a side is above 32,767"};
    if (smaller(down_.scale, across_.scale) < 1) return Refusal{"it only shrinks images"};
    if (int64_t{down_.reach(1)} * across_.reach(1) > kMostComposedTaps) return kWindowTooLarge;

    const Point box = widest_footprint(problem.lens, source, problem.target, {1, 1});
    const Point tile =
        widest_footprint(problem.lens, source, problem.target, {kComposedRows, kBandOutputs});
    // A footprint may begin late in one pixel, and is sampled with the pixel after its last.
    const auto pixels = [](float length) { return static_cast<int>(std::fmin(length, 1e6F)) + 3; };
    problem.rows = static_cast<int>(ceil_power_of_two(pixels(box.y)));
    problem.steps_across =
        static_cast<int>(ceil_div(pixels(tile.x) + kChunkPixels - 1, kStepPixels));
    if (pixels(box.x) + kChunkPixels - 1 > kStepPixels || problem.rows > kStepPixels ||
        problem.steps_across > kMostComposedSteps) {
      return kWindowTooLarge;
    }
    problem.tiles = Tiles::of(args_.output, problem.images, kComposedRows, kBandOutputs);
    plan.shared_bytes = ComposedLayout(problem).bytes;
    if (plan.shared_bytes > facts_.shared_bytes_per_block) return kWindowTooLarge;
    return {};
  }

  const ResampleArgs& args_;
  const DeviceFacts& facts_;
  ResamplePlan plan_;
  Axis down_;
  Axis across_;
};

}  // namespace

Selection<ResamplePlan> select(const ResampleArgs& args, const DeviceFacts& facts,
                               std::optional<ResampleVariant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const Planner planner(args, facts);
  if (variant) return planner.plan(*variant);
  if (args.camera && args.output.sizes[0] >= kImagesForComposed) {
    auto selection = planner.plan(Variant::kComposed);
    if (selection && pays_to_compose(selection.plan(), facts)) return selection;
  }
  const Variant first = args.camera ? Variant::kColumns : Variant::kBanded;
  for (const Variant faster : {first, Variant::kBanded, Variant::kColumns}) {
    if (auto selection = planner.plan(faster)) return selection;
  }
  return planner.plan(Variant::kDirect);
}

Status launch(const ResamplePlan& plan, void* /*workspace*/, Stream stream) {
  if (plan.problem.tiles.count == 0) return {};
  return plan.variant == Variant::kComposed  ? launch_composed(plan, stream)
         : plan.variant == Variant::kBanded  ? launch_banded(plan, stream)
         : plan.variant == Variant::kColumns ? launch_columns(plan, stream)
                                             : launch_direct(plan, stream);
}

}  // namespace warpsmith::image
