// One pass from source pixels to a model's input: to RGB, undistort, resize, crop or pad,
// normalise.
//
// Bytes are rounded to whole levels before they are normalised, as separate steps would leave them.
#pragma once

#include <vector>

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "kernels/image/filter.h"
#include "kernels/image/lens.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::image {

enum class ResampleVariant : uint8_t { kDirect, kColumns, kBanded, kComposed };
inline constexpr VariantNames<ResampleVariant, 4> kResampleVariants{
    {"direct", "columns", "banded", "composed"}};

// Sides are from 1 to kLargestSide.
struct Framing {
  Size size;  // with a width of 0, the height is that of the shorter side
  std::optional<Size> crop;
  // Keep the shape, fit inside `size`, and pad with this level.
  std::optional<float> letterbox;
};

struct Placement {
  Size resized;
  Size output;
  int64_t top = 0;  // of the output in the resized image
  int64_t left = 0;
};

// As `place` in image/_framing.py.
WS_API Placement place(Size source, const Framing& framing);

struct ResampleArgs {
  // One batch, or single images of any sizes. They have one dtype, and all or none are NV12.
  std::vector<Input> inputs;
  // [N, H, W, C] with any strides. Grey fills every channel, and a channel too many is dropped.
  TensorView output;
  Framing framing;
  Filter filter = Filter::kLinear;
  std::optional<Camera> camera;
  Colours colours;
  bool is_bgr = false;  // the inputs; the output is RGB
  std::array<float, kMostChannels> scale{1, 1, 1, 1};
  std::array<float, kMostChannels> shift{};
};

struct Source {
  Frames frames;
  Axis down;
  Axis across;
};

struct ResampleProblem {
  Target target;
  int64_t images = 0;
  float padding = 0;
  Lens lens;
  YuvMatrix yuv;
  Tiles tiles;
  // The most that any source needs: taps for one output, and rows and columns for a tile.
  // kComposed has the rows of one output instead, as a power of two.
  int taps_down = 0;
  int taps_across = 0;
  int rows = 0;
  int columns = 0;
  // kBanded: bytes of a staged pixel, and steps of 16 taps in a band.
  // kComposed: steps of 32 pixels across a tile.
  int pixel_bytes = 0;
  int steps_down = 0;
  int steps_across = 0;
  bool writes_words = false;  // RGB levels go out as they are, four pixels at a time
};

struct ResamplePlan {
  ResampleVariant variant = ResampleVariant::kDirect;
  DType dtype = kBytes;
  bool has_lens = false;
  bool samples_words = false;  // the lens is read through WordSampler
  ResampleProblem problem;
  std::vector<Source> sources;
  int shared_bytes = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<ResamplePlan> select(const ResampleArgs& args, const DeviceFacts& facts,
                                      std::optional<ResampleVariant> variant = std::nullopt);
// One launch for each 256 inputs.
WS_API Status launch(const ResamplePlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::image
