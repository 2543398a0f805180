#include "kernels/image/resample.h"

namespace warpsmith::image {
namespace {

// To the nearest whole number, and a half to the even one, as Python's round().
int64_t rounded_quotient(int64_t numerator, int64_t denominator) {
  const int64_t down = numerator / denominator;
  const int64_t twice_the_rest = 2 * (numerator % denominator);
  return down + (twice_the_rest + down % 2 > denominator ? 1 : 0);
}

// As torchvision's, which pads an image that is too small.
int64_t crop_start(int64_t size, int64_t crop) {
  return crop > size ? -((crop - size) / 2) : rounded_quotient(size - crop, 2);
}

Placement letterboxed(Size source, Size box) {
  const auto scaled = [](int64_t side, int64_t to, int64_t from) {
    return larger<int64_t>(rounded_quotient(side * to, from), 1);
  };
  const Size resized = box.height * source.width <= box.width * source.height
                           ? Size{box.height, scaled(source.width, box.height, source.height)}
                           : Size{scaled(source.height, box.width, source.width), box.width};
  return {resized, box, crop_start(resized.height, box.height),
          crop_start(resized.width, box.width)};
}

}  // namespace

Placement place(Size source, const Framing& framing) {
  const int64_t side = framing.size.height;
  Placement placement{framing.size, framing.size};
  if (framing.letterbox) {
    placement = letterboxed(source, framing.size.width == 0 ? Size{side, side} : framing.size);
  } else if (framing.size.width == 0) {
    const int64_t shorter = smaller(source.height, source.width);
    const Size resized{side * source.height / shorter, side * source.width / shorter};
    placement = {resized, resized};
  }
  if (framing.crop) {
    placement.top += crop_start(placement.output.height, framing.crop->height);
    placement.left += crop_start(placement.output.width, framing.crop->width);
    placement.output = *framing.crop;
  }
  return placement;
}

}  // namespace warpsmith::image
