// Which source pixels make a resized one, along one axis, and with what weights.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace warpsmith::image {

// The first four are Pillow's. The sharp ones are OpenCV's, which do not widen as an image shrinks.
enum class Filter : uint8_t { kNearest, kBox, kLinear, kCubic, kSharpLinear, kSharpCubic };

WS_HOST_DEVICE constexpr bool is_antialiased(Filter filter) {
  return filter == Filter::kBox || filter == Filter::kLinear || filter == Filter::kCubic;
}

struct Span {
  int first;
  int count;

  WS_HOST_DEVICE int end() const { return first + count; }
};

struct Window : Span {
  Filter filter;
  double start;  // the first tap's distance from the centre, in the filter's units
  double step;

  // Not yet divided by total().
  template <class Real = float>
  WS_HOST_DEVICE Real weight(int tap) const {
    if (filter == Filter::kNearest || filter == Filter::kBox) return 1;
    const Real x =
        std::fabs(static_cast<Real>(start) + static_cast<Real>(tap) * static_cast<Real>(step));
    if (filter == Filter::kLinear || filter == Filter::kSharpLinear) return larger<Real>(1 - x, 0);
    const Real a = filter == Filter::kCubic ? -0.5F : -0.75F;
    if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
  }

  template <class Real = float>
  WS_HOST_DEVICE Real total() const {
    Real sum = 0;
    for (int tap = 0; tap < count; ++tap) sum += weight<Real>(tap);
    return sum;
  }
};

// Where a pixel lies exactly on a box's edge, or a centre between two pixels, Pillow's rounding
// errors decide. So positions are doubles here too, and take the same steps.
struct Axis {
  double scale = 1;  // source pixels to a resized one
  int size = 1;      // of the source
  int resized = 1;
  int offset = 0;  // the output's first pixel among the resized ones; below 0 if it is padding
  Filter filter = Filter::kNearest;

  WS_HOST_DEVICE bool is_padding(int output) const {
    return output + offset < 0 || output + offset >= resized;
  }

  // Padding has the window of the nearest pixel. Only kSharpCubic's reaches beyond the source,
  // whose edge it repeats.
  WS_HOST_DEVICE Window window(int output) const {
    const int index = smaller(larger(output + offset, 0), resized - 1);
    if (filter == Filter::kNearest) return {{nearest(index), 1}, filter, 0, 0};
    const double centre = product(index + 0.5, scale);
    const double step = stretch() > 1 ? 1 / scale : 1;
    const auto distance = [&](int pixel) { return product(pixel - centre + 0.5, step); };
    int first = static_cast<int>(floor(centre - radius() + 0.5));
    int end = static_cast<int>(centre + radius() + 0.5);
    if (filter != Filter::kSharpCubic) {
      first = larger(first, 0);
      end = smaller(end, size);
    }
    if (filter == Filter::kBox && end - first > 1) {
      first += distance(first) <= -0.5 ? 1 : 0;
      end -= distance(end - 1) > 0.5 ? 1 : 0;
    }
    return {{first, larger(end - first, 1)}, filter, distance(first), step};
  }

  // What `count` neighbouring outputs read.
  WS_HOST_DEVICE Span span(int output, int count) const {
    const int first = window(output).first;
    return {first, window(output + count - 1).end() - first};
  }

  // No span of that many is longer, for an antialiased filter.
  WS_HOST_DEVICE int reach(int count) const {
    return static_cast<int>(smaller<double>((count - 1) * scale + 2 * radius() + 2, size));
  }

 private:
  WS_HOST_DEVICE double stretch() const { return is_antialiased(filter) ? larger(scale, 1.0) : 1; }

  WS_HOST_DEVICE double radius() const {
    const bool is_cubic = filter == Filter::kCubic || filter == Filter::kSharpCubic;
    return product(stretch(), is_cubic ? 2 : filter == Filter::kBox ? 0.5 : 1);
  }

  // Rounded by itself, and never as part of a multiply-add.
  static WS_HOST_DEVICE double product(double a, double b) {
#ifdef __CUDA_ARCH__
    return __dmul_rn(a, b);
#else
    return a * b;
#endif
  }

  WS_HOST_DEVICE int nearest(int index) const {
    double centre = product(index + 0.5, scale);
    // Pillow keeps a running sum. Only a tie shows its errors, and a short fraction has none.
    if (fabs(centre - rint(centre)) < 1e-7 && scale != static_cast<float>(scale)) {
      centre = scale / 2;
      for (int i = 0; i < index; ++i) centre += scale;
    }
    return smaller(static_cast<int>(centre), size - 1);
  }
};

}  // namespace warpsmith::image
