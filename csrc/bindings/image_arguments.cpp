#include "bindings/image_arguments.h"

#include "bindings/layout.h"

namespace warpsmith::binding {

void require(bool condition, const char* otherwise) {
  if (!condition) throw Declined{otherwise};
}

Format format_named(std::string_view name) {
  if (name == "rgb" || name == "bgr") return {3, name == "bgr"};
  if (name == "rgba" || name == "bgra") return {4, name == "bgra"};
  require(name == "gray" || name == "nv12", "the format is unknown");
  return {1, false, name == "nv12"};
}

image::Filter filter_named(std::string_view mode, bool antialias) {
  using image::Filter;
  if (mode == "bilinear") return antialias ? Filter::kLinear : Filter::kSharpLinear;
  if (mode == "bicubic") return antialias ? Filter::kCubic : Filter::kSharpCubic;
  require(mode == "nearest" || mode == "area", "the mode is unknown");
  return mode == "area" ? Filter::kBox : Filter::kNearest;
}

image::Colours colours_named(std::string_view matrix, bool full_range) {
  if (matrix == "bt709") return {0.2126, 0.0722, full_range};
  if (matrix == "bt2020") return {0.2627, 0.0593, full_range};
  require(matrix == "bt601", "the matrix is unknown");
  return {0.299, 0.114, full_range};
}

image::Camera camera_of(Floats parameters) {
  constexpr size_t kBeforeDistortion = 8;
  image::Camera camera;
  require(parameters.size() == kBeforeDistortion + camera.distortion.size(), "it is no camera");
  const auto whole = [&](size_t i) { return static_cast<int64_t>(parameters[i]); };
  camera = {parameters[0], parameters[1],        parameters[2],     parameters[3],
            parameters[4], {whole(5), whole(6)}, parameters[7] != 0};
  std::copy(parameters.begin() + kBeforeDistortion, parameters.end(), camera.distortion.begin());
  return camera;
}

image::Size size_of(at::IntArrayRef sides) {
  const auto fits = [](int64_t side) { return side >= 1 && side <= image::kLargestSide; };
  require((sides.size() == 1 || sides.size() == 2) && fits(sides.front()) && fits(sides.back()),
          "a size is not one or two numbers from 1 to 2^24");
  return {sides.front(), sides.size() == 2 ? sides.back() : 0};
}

TensorView batch_of(const Tensor& images, int rank) {
  TensorView view = view_of(images);
  require(view.rank() == rank || view.rank() == rank - 1, "the images have the wrong rank");
  if (view.rank() == rank) return view;
  Dims sizes{1};
  for (const int64_t size : view.sizes) sizes.push_back(size);
  return broadcast_view(view, sizes);
}

image::Input nv12_of(const Tensor& frames, const Tensor* uv) {
  require(frames.scalar_type() == at::kByte, "NV12 is uint8");
  TensorView luma = batch_of(frames, 3);
  TensorView chroma = luma;
  if (uv != nullptr) {
    require(uv->dim() == frames.dim(), "the planes differ in rank");
    chroma = batch_of(*uv, 3);
  } else {
    require(luma.sizes[1] % 3 == 0, "the rows are not a multiple of 3");
    chroma.sizes[1] /= 3;
    luma.sizes[1] -= chroma.sizes[1];
    chroma.data = static_cast<char*>(luma.data) + luma.sizes[1] * luma.strides[1];
  }
  luma.sizes.push_back(1);
  luma.strides.push_back(1);
  return {luma, chroma};
}

}  // namespace warpsmith::binding
