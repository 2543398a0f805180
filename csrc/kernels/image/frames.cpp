#include "kernels/image/frames.h"

#include <cmath>

namespace warpsmith::image {
namespace {

const char* complaint_about_shape(const TensorView& view) {
  if (view.rank() != 4 || view.sizes[3] < 1 || view.sizes[3] == 2 || view.sizes[3] > kMostChannels)
    return "the images are not [N, H, W, C] with 1, 3 or 4 channels";
  if (larger(view.sizes[1], view.sizes[2]) > kLargestSide) return "a side is above 2^24 pixels";
  return nullptr;
}

bool rows_start_on_words(const TensorView& view) {
  const auto fits = [&](int dim) { return view.sizes[dim] == 1 || view.strides[dim] % 4 == 0; };
  return is_aligned(view.data, 4) && fits(0) && fits(1);
}

}  // namespace

Tiles Tiles::of(const TensorView& output, int64_t images, int64_t height, int64_t width) {
  const int64_t down = ceil_div(output.sizes[1], height);
  const int64_t across = ceil_div(output.sizes[2], width);
  return {static_cast<int>(images), static_cast<int>(height),
          static_cast<int>(width),  Divisor(down),
          Divisor(across),          ceil_div(output.sizes[0], images) * down * across};
}

const char* complaint_about(const Input& input) {
  const TensorView& pixels = input.pixels;
  if (const char* complaint = complaint_about_shape(pixels)) return complaint;
  if (pixels.sizes[1] == 0 || pixels.sizes[2] == 0) return "the images have no pixels";
  if (pixels.dtype != kBytes && pixels.dtype != DType::kFloat16 && pixels.dtype != DType::kFloat32)
    return "the dtype is not uint8, float16 or float32";
  if (!input.chroma) return nullptr;
  const TensorView& chroma = *input.chroma;
  const bool fits = pixels.dtype == kBytes && pixels.sizes[3] == 1 && pixels.sizes[2] % 2 == 0 &&
                    chroma.dtype == kBytes && chroma.rank() == 3 &&
                    chroma.sizes[0] == pixels.sizes[0] && 2 * chroma.sizes[1] == pixels.sizes[1] &&
                    chroma.sizes[2] == pixels.sizes[2] && chroma.strides[2] == 1 &&
                    chroma.strides[1] < kShortPositions;
  return fits ? nullptr : "the planes are not NV12 of even sizes";
}

const char* complaint_about_output(const TensorView& output) {
  if (output.dtype != kBytes && !is_floating(output.dtype))
    return "the output's dtype is not uint8, float16, bfloat16 or float32";
  return complaint_about_shape(output);
}

Frames frames_of(const Input& input) {
  const TensorView& pixels = input.pixels;
  const auto channels = static_cast<uint8_t>(pixels.sizes[3]);
  Frames frames{pixels.data,
                nullptr,
                {pixels.strides[0], pixels.strides[1], pixels.strides[2],
                 channels == 1 ? 0 : pixels.strides[3]},
                0,
                0,
                static_cast<int>(pixels.sizes[1]),
                static_cast<int>(pixels.sizes[2]),
                channels};
  frames.is_packed = pixels.dtype == kBytes && (channels == 1 || pixels.strides[3] == 1) &&
                     (frames.width == 1 || pixels.strides[2] == channels);
  frames.has_words = frames.is_packed && frames.width % 4 == 0 && rows_start_on_words(pixels);
  if (input.chroma) {
    frames.chroma = static_cast<const uint8_t*>(input.chroma->data);
    frames.chroma_stride = input.chroma->strides[0];
    frames.chroma_pitch = static_cast<int>(input.chroma->strides[1]);
    frames.channels = 3;
    frames.is_packed = false;
    frames.has_words = frames.has_words && rows_start_on_words(*input.chroma);
  }
  return frames;
}

Target target_of(const TensorView& output) {
  const auto size = [&](int dim) { return static_cast<int>(output.sizes[dim]); };
  const Dims& strides = output.strides;
  return {output.data, output.dtype, size(1),
          size(2),     size(3),      {strides[0], strides[1], strides[2], strides[3]}};
}

YuvMatrix matrix_of(const Colours& colours) {
  const auto fixed = [](double value) {
    return static_cast<int>(std::lround(std::ldexp(value, YuvMatrix::kShift)));
  };
  const double chroma = colours.full_range ? 2 : 2 * 255.0 / 224;
  const double red = chroma * (1 - colours.red);
  const double blue = chroma * (1 - colours.blue);
  const double green = 1 - colours.red - colours.blue;
  return {colours.full_range ? 0 : 16,
          fixed(colours.full_range ? 1 : 255.0 / 219),
          fixed(red),
          fixed(-blue * colours.blue / green),
          fixed(-red * colours.red / green),
          fixed(blue)};
}

}  // namespace warpsmith::image
