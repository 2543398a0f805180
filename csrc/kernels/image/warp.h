// Each output pixel is read from a given place in the source, bilinearly. Outside it is 0.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "kernels/image/lens.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::image {

enum class WarpVariant : uint8_t { kExact, kWords, kTexture };
inline constexpr VariantNames<WarpVariant, 3> kWarpVariants{{"exact", "words", "texture"}};

struct WarpArgs {
  TensorView input;   // [N, H, W, C]
  TensorView output;  // contiguous, with the same dtype and channels
  // Either a camera, or float32 maps of the output's height and width.
  std::optional<Camera> camera;
  TensorView map_x;
  TensorView map_y;
};

struct Map {
  const float* data = nullptr;
  int64_t strides[2] = {};

  WS_HOST_DEVICE float at(int y, int x) const { return data[y * strides[0] + x * strides[1]]; }
};

struct WarpProblem {
  Frames frames;
  Target target;
  int64_t images = 0;
  Tiles tiles;
  Lens lens;
  Zoom zoom;
  Map map_x;
  Map map_y;

  WS_HOST_DEVICE Point source_of(int y, int x) const {
    if (map_x.data == nullptr) return lens.source_of(y, x, zoom);
    return {map_x.at(y, x), map_y.at(y, x)};
  }
};

struct WarpPlan {
  WarpVariant variant = WarpVariant::kExact;
  WarpProblem problem;
  size_t workspace_bytes = 0;
};

// It never chooses kTexture, which is less exact.
WS_API Selection<WarpPlan> select(const WarpArgs& args, const DeviceFacts& facts,
                                  std::optional<WarpVariant> variant = std::nullopt);
// `workspace` holds plan.workspace_bytes.
WS_API Status launch(const WarpPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::image
