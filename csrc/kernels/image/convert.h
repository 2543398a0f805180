// From one colour format to another. Grey is the luma, and a new alpha channel is opaque.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "kernels/image/frames.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::image {

enum class ConvertVariant : uint8_t { kPixels, kWords };
inline constexpr VariantNames<ConvertVariant, 2> kConvertVariants{{"pixels", "words"}};

// The numbers of channels say which formats these are.
struct ConvertArgs {
  Input input;
  TensorView output;  // contiguous, with the input's dtype, height and width
  Colours colours;
  bool from_bgr = false;
  bool to_bgr = false;
};

struct ConvertProblem {
  Frames frames;
  Target target;
  Tiles tiles;
  YuvMatrix yuv;
  float luma[3] = {};  // in the order of the input's channels
  bool swaps = false;
};

struct ConvertPlan {
  ConvertVariant variant = ConvertVariant::kPixels;
  ConvertProblem problem;
  size_t workspace_bytes = 0;
};

WS_API Selection<ConvertPlan> select(const ConvertArgs& args, const DeviceFacts& facts,
                                     std::optional<ConvertVariant> variant = std::nullopt);
WS_API Status launch(const ConvertPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::image
