// A filter pass as a matrix product: 8 outputs' weights, which form a band, times 8 lines of bytes.
//
// Weights have Pillow's 22 fractional bits, so that every level equals Pillow's. The tensor cores
// take 8. So a weight's three bytes are three rows of the left operand, whose sums are joined last.
#pragma once

#include "device/ptx/mma.cuh"
#include "kernels/image/pixels.cuh"

namespace warpsmith::image {

// Where a band begins in the tile's span, which is on a word, and its length.
struct BandExtent {
  int origin;
  int steps;
};

inline constexpr int kWeightShift = 22;

// A lane's four taps of one step: their low, middle and high bytes.
struct Fragment {
  uint32_t bytes[3];
};

// All the bands of a tile along one axis, in shared memory.
struct Bands {
  Fragment* weights;  // for each band, step and lane
  BandExtent* extents;
  int pitch;  // in steps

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
    const double share = (1 << kWeightShift) / window.total<double>();
    for (int tap = 0; tap < window.count; ++tap) {
      const int weight = __double2int_rn(window.weight<double>(tap) * share);
      const int place = start + tap;
      int8_t* low = bytes + place / kStepTaps * kStepBytes +
                    place % kStepTaps / 4 * sizeof(Fragment) + place % 4;
      // Each byte counts from -128 to 127, so it may have borrowed from the next.
      low[0] = static_cast<int8_t>(weight);
      low[4] = static_cast<int8_t>((weight + 0x80) >> 8);
      low[8] = static_cast<int8_t>((weight + 0x8080) >> 16);
    }
  }

  WS_DEVICE Fragment fragment(int band, int step) const {
    return weights[(band * pitch + step) * kWarpSize + threadIdx.x % kWarpSize];
  }
};

// A lane gives four taps of line lane / 4, and gets output lane / 4 of lines 2 (lane % 4) and the
// next.
class BandSums {
 public:
  WS_DEVICE void add(const Fragment& weights, uint32_t taps) {
    ptx::mma_bytes(lower_, weights.bytes[0], weights.bytes[1], taps);
    ptx::mma_bytes(high_, weights.bytes[2], taps);
  }

  // Rounded, and not yet clamped.
  WS_DEVICE int level(int line) const {
    const uint32_t upper = uint32_t{256} * high_[line] + lower_[2 + line];
    return static_cast<int>(256 * upper + lower_[line] + (1 << kWeightShift) / 2) >> kWeightShift;
  }

 private:
  int lower_[4] = {};
  int high_[2] = {};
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
