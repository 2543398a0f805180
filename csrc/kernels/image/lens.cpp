#include "kernels/image/lens.h"

#include <algorithm>

namespace warpsmith::image {
namespace {

using Row = std::array<double, 3>;

// The rows of the homography onto a sensor that is turned about x and then about y.
std::array<Row, 3> tilt_of(double about_x, double about_y) {
  const double cos_x = std::cos(about_x);
  const double sin_x = std::sin(about_x);
  const double cos_y = std::cos(about_y);
  const double sin_y = std::sin(about_y);
  return {{{cos_x, 0, 0}, {-sin_x * sin_y, cos_y, 0}, {sin_y, -cos_y * sin_x, cos_y * cos_x}}};
}

}  // namespace

Lens Lens::of(const Camera& camera) {
  const auto& distortion = camera.distortion;
  Lens lens;
  lens.is_fisheye = camera.is_fisheye;
  lens.is_simple =
      std::all_of(distortion.begin() + 5, distortion.end(), [](double k) { return k == 0; });
  lens.calibrated = {static_cast<float>(camera.calibrated.width),
                     static_cast<float>(camera.calibrated.height)};
  std::copy_n(distortion.begin(), std::size(lens.k), lens.k);

  const double centre_x = camera.centre_x + 0.5;
  const double centre_y = camera.centre_y + 0.5;
  const double shear = camera.skew / camera.focal_y;
  const std::array to_ray{1 / camera.focal_x, -shear / camera.focal_x,
                          (shear * centre_y - centre_x) / camera.focal_x, 1 / camera.focal_y,
                          -centre_y / camera.focal_y};
  std::copy(to_ray.begin(), to_ray.end(), lens.to_ray);

  const auto [x, y, depth] = tilt_of(distortion[12], distortion[13]);
  for (size_t i = 0; i < 3; ++i) {
    lens.to_sensor[i] =
        static_cast<float>(camera.focal_x * x[i] + camera.skew * y[i] + centre_x * depth[i]);
    lens.to_sensor[3 + i] = static_cast<float>(camera.focal_y * y[i] + centre_y * depth[i]);
    lens.to_sensor[6 + i] = static_cast<float>(depth[i]);
  }
  return lens;
}

}  // namespace warpsmith::image
