// From the image ops' arguments to the kernels'. Each function throws Declined at a bad one, which
// Python then explains.
#pragma once

#include "bindings/call.h"
#include "kernels/image/resample.h"

namespace warpsmith::binding {

using Floats = at::ArrayRef<double>;

struct Format {
  int64_t channels;
  bool is_bgr = false;
  bool is_nv12 = false;
};

void require(bool condition, const char* otherwise);

Format format_named(std::string_view name);
image::Filter filter_named(std::string_view mode, bool antialias);
image::Colours colours_named(std::string_view matrix, bool full_range);
// As Camera.parameters in ops/image/camera.py.
image::Camera camera_of(Floats parameters);
// One number leaves the width 0.
image::Size size_of(at::IntArrayRef sides);

// With a batch dimension, if it has one less than `rank`.
TensorView batch_of(const Tensor& images, int rank = 4);
// Without `uv`, the chroma is the last third of the rows.
image::Input nv12_of(const Tensor& frames, const Tensor* uv);

}  // namespace warpsmith::binding
