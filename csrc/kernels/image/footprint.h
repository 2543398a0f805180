// Where a rectangle of the straightened image lies in the camera's own.
#pragma once

#include "kernels/image/filter.h"
#include "kernels/image/lens.h"

namespace warpsmith::image {

// An estimate from its corners, with a margin for the bend of the sides between them.
struct Footprint {
  static constexpr float kMargin = 0.25F;

  Point least{INFINITY, INFINITY};
  Point most{-INFINITY, -INFINITY};

  WS_HOST_DEVICE Footprint(const Lens& lens, const Zoom& zoom, Span down, Span across) {
    for (int i = 0; i < 4; ++i) {
      const Point point = lens.source_of(down.first + (down.count - 1) * (i / 2),
                                         across.first + (across.count - 1) * (i % 2), zoom);
      least = {smaller(least.x, point.x - kMargin), smaller(least.y, point.y - kMargin)};
      most = {larger(most.x, point.x + kMargin), larger(most.y, point.y + kMargin)};
    }
  }
};

}  // namespace warpsmith::image
