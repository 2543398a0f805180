// Images as the callers describe them, and as the kernels read and write them.
#pragma once

#include <optional>

#include "core/indexer.h"
#include "core/tensor_view.h"

namespace warpsmith::image {

inline constexpr DType kBytes = DType::kBits8;  // levels from 0 to 255
inline constexpr int kMostChannels = 4;
// Up to here a float32 can name every pixel.
inline constexpr int64_t kLargestSide = 1 << 24;

struct Size {
  int64_t height = 0;
  int64_t width = 0;
};

struct Input {
  TensorView pixels;  // [N, H, W, C] with 1, 3 or 4 channels: bytes, float16 or float32
  // For NV12, whose `pixels` are the luma: [N, H / 2, W], with U and V in turn along a dense row.
  std::optional<TensorView> chroma;
};

// How much of the luma is red and blue, and whether it goes from 0 to 255 or from 16 to 235.
struct Colours {
  double red = 0.299;
  double blue = 0.114;
  bool full_range = false;
};

// From YUV to RGB, in fixed point.
struct YuvMatrix {
  static constexpr int kShift = 20;

  int black = 0;
  int luma = 0;
  int red_v = 0;
  int green_u = 0;
  int green_v = 0;
  int blue_u = 0;
};

struct Frames {
  const void* data = nullptr;
  const uint8_t* chroma = nullptr;
  int64_t strides[4] = {};    // one channel has a stride of 0, so that grey reads as RGB
  int64_t chroma_stride = 0;  // from image to image
  int chroma_pitch = 0;
  int height = 0;
  int width = 0;
  uint8_t channels = 0;
  bool is_packed = false;  // each row is adjacent bytes
  bool has_words = false;  // and is whole, aligned groups of four pixels
};

// Each channel is written as value * scale + shift.
struct Target {
  void* data = nullptr;
  DType dtype = kBytes;
  int height = 0;
  int width = 0;
  int channels = 0;
  int64_t strides[4] = {};
  float scale[kMostChannels] = {1, 1, 1, 1};
  float shift[kMostChannels] = {};
};

// The part of the output that a block makes.
struct Tile {
  int64_t image;
  int top;
  int left;
  int height;
  int width;
};

// Numbers tiles from left to right, then downwards. Each is cut from `images` images at once.
struct Tiles {
  int images = 1;
  int height = 1;
  int width = 1;
  Divisor down;
  Divisor across;
  int64_t count = 0;

  WS_API static Tiles of(const TensorView& output, int64_t images, int64_t height, int64_t width);

  WS_HOST_DEVICE Tile at(uint32_t index, const Target& target) const {
    const auto row = across.divide_as(index);
    const auto group = down.divide_as(row.quotient);
    const int top = static_cast<int>(group.remainder) * height;
    const int left = static_cast<int>(row.remainder) * width;
    return {int64_t{group.quotient} * images, top, left, smaller(height, target.height - top),
            smaller(width, target.width - left)};
  }
};

// Each gives the reason why the kernels cannot take it, or null.
WS_API const char* complaint_about(const Input& input);
WS_API const char* complaint_about_output(const TensorView& output);

WS_API Frames frames_of(const Input& input);
WS_API Target target_of(const TensorView& output);
WS_API YuvMatrix matrix_of(const Colours& colours);

}  // namespace warpsmith::image
