// A filter pass as a matrix product: 8 outputs' weights, which form a band, times 8 lines of bytes.
//
// A weight is 16 bits, and the tensor cores take 8. So its high and low bytes are two rows of the
// left operand, and their sums are joined at the end.
#pragma once

#include "device/ptx/mma.cuh"
#include "kernels/image/pixels.cuh"

namespace warpsmith::image {

// Where a band begins in the tile's span, which is on a word, and its length.
struct BandExtent {
  int origin;
  int steps;
};

// All the bands of a tile along one axis, in shared memory.
struct Bands {
  uint2* weights;  // for each band, step and lane: four high bytes and four low ones
  BandExtent* extents;
  int pitch;  // in steps
  int shift;  // of the fixed point

  // The wider the filter, the smaller its weights, and the more bits they can be given.
  static WS_DEVICE int shift_for(const Axis& axis) {
    return 14 + smaller(31 - __clz(static_cast<int>(larger(axis.scale, 1.0))), 8);
  }

  // Writes one output's weights over zeros. The tile has `count` outputs, from `first_output` on.
  WS_DEVICE void fill(const Axis& axis, int first_output, int count, int span_first,
                      int output) const {
    const int band = output / kBandOutputs;
    const Window window = axis.window(first_output + output);
    const int origin = (axis.window(first_output + band * kBandOutputs).first - span_first) & ~3;
    const int start = window.first - span_first - origin;
    if (output % kBandOutputs == kBandOutputs - 1 || output == count - 1)
      extents[band] = {origin, (start + window.count + kStepTaps - 1) / kStepTaps};

    auto* bytes =
        reinterpret_cast<int8_t*>(weights + band * pitch * kWarpSize + output % kBandOutputs * 4);
    const float share = static_cast<float>(1 << shift) / window.total();
    // Rounding the running total makes the weights add up to exactly 1.
    float total = 0;
    int given = 0;
    for (int tap = 0; tap < window.count; ++tap) {
      total += window.weight(tap);
      const int weight = __float2int_rn(total * share) - given;
      given += weight;
      const int place = start + tap;
      int8_t* high = bytes + place / kStepTaps * kStepBytes + place % kStepTaps / 4 * 8 + place % 4;
      high[0] = static_cast<int8_t>((weight + 128) >> 8);
      high[4] = static_cast<int8_t>(weight);
    }
  }

  WS_DEVICE uint2 fragment(int band, int step) const {
    return weights[(band * pitch + step) * kWarpSize + threadIdx.x % kWarpSize];
  }
};

// A lane gives four taps of line lane / 4, and gets output lane / 4 of lines 2 (lane % 4) and the
// next.
class BandSums {
 public:
  WS_DEVICE void add(uint2 weights, uint32_t taps) {
    ptx::mma_bytes(sums_, weights.x, weights.y, taps);
  }

  WS_DEVICE uint32_t level(int line, int shift) const {
    return clamped_to_byte((sums_[line] * 256 + sums_[2 + line] + (1 << shift) / 2) >> shift);
  }

 private:
  int sums_[4] = {};
};

// From four pixels as they lie in memory to a word for each channel.
template <int Channels>
WS_DEVICE void split_channels(uint32_t (&words)[Channels]) {
  if constexpr (Channels == 3) {
    const uint32_t early = __byte_perm(words[0], words[1], 0x5241);  // g0 g1 b0 b1
    const uint32_t late = __byte_perm(words[1], words[2], 0x6352);   // r2 r3 g2 g3
    words[0] = __byte_perm(words[0], late, 0x5430);
    words[1] = __byte_perm(early, late, 0x7610);
    words[2] = __byte_perm(early, words[2], 0x7432);
  } else if constexpr (Channels == 4) {
    const uint32_t halves[4] = {
        __byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140),
        __byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
#pragma unroll
    for (int c = 0; c < 4; ++c)
      words[c] = __byte_perm(halves[c / 2 * 2], halves[c / 2 * 2 + 1], c % 2 ? 0x7632 : 0x5410);
  }
}

}  // namespace warpsmith::image
