// OpenCV's two lens models: where a pixel of the straightened image lies in the camera's own.
#pragma once

#include <array>
#include <cmath>

#include "kernels/image/frames.h"

namespace warpsmith::image {

struct Camera {
  double focal_x = 1;
  double skew = 0;
  double centre_x = 0;
  double focal_y = 1;
  double centre_y = 0;
  Size calibrated;  // or zeros, for the size of whatever image comes
  bool is_fisheye = false;
  // k1 k2 p1 p2 k3 k4 k5 k6 s1 s2 s3 s4 and the sensor's two tilts; for a fisheye, k1 to k4.
  std::array<double, 14> distortion{};
};

struct Point {
  float x;
  float y;
};

// From an image's pixels to those of the size that the camera was calibrated at, and back.
struct Zoom {
  Point in{1, 1};
  Point out{1, 1};
};

struct Lens {
  bool is_fisheye = false;
  bool is_simple = false;  // a pinhole with no coefficient past k3, which saves two divisions
  Point calibrated{};
  // Both count from the image's corner, where a zoom is a plain product.
  float to_ray[5] = {};
  float to_sensor[9] = {};
  float k[12] = {};

  WS_API static Lens of(const Camera& camera);

  WS_HOST_DEVICE Zoom zoom_for(const Frames& frames) const {
    if (calibrated.x == 0) return {};
    const Point size{static_cast<float>(frames.width), static_cast<float>(frames.height)};
    return {{calibrated.x / size.x, calibrated.y / size.y},
            {size.x / calibrated.x, size.y / calibrated.y}};
  }

  // A caller that knows of is_simple, for a pinhole, is spared the branches.
  template <bool IsSimplePinhole = false>
  WS_HOST_DEVICE Point source_of(int row, int column, const Zoom& zoom) const {
    const float u = (static_cast<float>(column) + 0.5F) * zoom.in.x;
    const float v = (static_cast<float>(row) + 0.5F) * zoom.in.y;
    const Point ray{to_ray[0] * u + to_ray[2] + to_ray[1] * v, to_ray[3] * v + to_ray[4]};
    const Point bent =
        !IsSimplePinhole && is_fisheye ? fisheye(ray) : pinhole(ray, IsSimplePinhole || is_simple);
    const auto times_row = [&](int i) {
      return to_sensor[i] * bent.x + (to_sensor[i + 1] * bent.y + to_sensor[i + 2]);
    };
    const float depth = IsSimplePinhole || is_simple ? 1 : 1 / times_row(6);
    return {times_row(0) * depth * zoom.out.x - 0.5F, times_row(3) * depth * zoom.out.y - 0.5F};
  }

 private:
  WS_HOST_DEVICE Point pinhole(Point ray, bool ends_at_k3) const {
    const auto [x, y] = ray;
    const float r2 = x * x + y * y;
    float radial = 1 + r2 * (k[0] + r2 * (k[1] + r2 * k[4]));
    Point shift{2 * k[2] * x * y + k[3] * (r2 + 2 * x * x),
                2 * k[3] * x * y + k[2] * (r2 + 2 * y * y)};
    if (!ends_at_k3) {
      radial /= 1 + r2 * (k[5] + r2 * (k[6] + r2 * k[7]));
      shift = {shift.x + r2 * (k[8] + r2 * k[9]), shift.y + r2 * (k[10] + r2 * k[11])};
    }
    return {x * radial + shift.x, y * radial + shift.y};
  }

  WS_HOST_DEVICE Point fisheye(Point ray) const {
    const float radius = sqrtf(ray.x * ray.x + ray.y * ray.y);
    const float angle = atanf(radius);
    const float a2 = angle * angle;
    const float bent = angle * (1 + a2 * (k[0] + a2 * (k[1] + a2 * (k[2] + a2 * k[3]))));
    const float factor = radius > 1e-8F ? bent / radius : 1;
    return {ray.x * factor, ray.y * factor};
  }
};

}  // namespace warpsmith::image
