// Reading and writing one pixel, in any format. A reader is called with a row and a column.
#pragma once

#include "device/numeric.cuh"
#include "device/ptx/load.cuh"
#include "device/ptx/saturate.cuh"
#include "kernels/image/launchers.h"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::image {

struct alignas(16) Pixel {
  float channels[kMostChannels];

  template <int Channels = kMostChannels>
  WS_DEVICE void add(const Pixel& other, float weight) {
#pragma unroll
    for (int c = 0; c < Channels; ++c) channels[c] += other.channels[c] * weight;
  }
};

// From 2^23 on, a float's low bits are a whole number. The conversion instructions would be
// simpler, but run at an eighth of an addition's rate.
inline constexpr float kWholeNumbers = 0x1p23F;

WS_DEVICE float level_of(uint32_t word, int byte = 0) {
  return __uint_as_float(__byte_perm(word, __float_as_uint(kWholeNumbers), 0x7440 + byte)) -
         kWholeNumbers;
}

// In the low byte. Halves go up, as Pillow's do.
WS_DEVICE uint32_t byte_of(float level) {
  return __float_as_uint(__fadd_rd(fminf(fmaxf(level, 0), 255) + 0.5F, kWholeNumbers));
}

WS_DEVICE uint32_t word_of(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) {
  return __byte_perm(__byte_perm(first, second, 0x40), __byte_perm(third, fourth, 0x40), 0x5410);
}

WS_DEVICE uint32_t packed(const Pixel& pixel) {
  const float* levels = pixel.channels;
  return word_of(byte_of(levels[0]), byte_of(levels[1]), byte_of(levels[2]), byte_of(levels[3]));
}

WS_DEVICE Pixel unpacked(uint32_t word) {
  return {{level_of(word, 0), level_of(word, 1), level_of(word, 2), level_of(word, 3)}};
}

WS_DEVICE Pixel rounded(Pixel pixel) {
#pragma unroll
  for (float& level : pixel.channels) level = __uint_as_float(byte_of(level)) - kWholeNumbers;
  return pixel;
}

// Four RGBA pixels as three words of RGB.
WS_DEVICE void store_without_alpha(uint32_t* words, uint4 four) {
  words[0] = __byte_perm(four.x, four.y, 0x4210);
  words[1] = __byte_perm(four.y, four.z, 0x5421);
  words[2] = __byte_perm(four.z, four.w, 0x6542);
}

template <class T>
class PlainReader {
 public:
  static constexpr bool kReadsBytes = sizeof(T) == 1;

  template <class Problem>
  WS_DEVICE PlainReader(const Problem& /*problem*/, const Frames& frames, int64_t image)
      : frames_(frames), first_(static_cast<const T*>(frames.data) + image * frames.strides[0]) {}

  WS_DEVICE Pixel operator()(int y, int x) const {
    const T* pixel = first_ + y * frames_.strides[1] + x * frames_.strides[2];
    const auto channel = [&](int c) {
      const T value = __ldg(pixel + c * frames_.strides[3]);
      if constexpr (kReadsBytes) {
        return level_of(value);
      } else {
        return to_float(value);
      }
    };
    const float opaque = kReadsBytes ? 255 : 1;
    return {{channel(0), channel(1), channel(2), frames_.channels == 4 ? channel(3) : opaque}};
  }

 private:
  const Frames& frames_;
  const T* first_;
};

// Each pair of U and V serves a square of four pixels.
class Nv12Reader {
 public:
  static constexpr bool kReadsBytes = true;

  template <class Problem>
  WS_DEVICE Nv12Reader(const Problem& problem, const Frames& frames, int64_t image)
      : frames_(frames),
        matrix_(problem.yuv),
        luma_(static_cast<const uint8_t*>(frames.data) + image * frames.strides[0]),
        chroma_(frames.chroma + image * frames.chroma_stride) {}

  WS_DEVICE Pixel operator()(int y, int x) const {
    const uint8_t* chroma = chroma_ + int64_t{y / 2} * frames_.chroma_pitch + (x & ~1);
    const uint8_t* luma = luma_ + y * frames_.strides[1] + x * frames_.strides[2];
    return unpacked(rgba(__ldg(luma), __ldg(chroma), __ldg(chroma + 1)));
  }

  WS_DEVICE void prefetch(int y, int x) const {
    ptx::prefetch_to_l2(luma_ + y * frames_.strides[1] + x);
    ptx::prefetch_to_l2(chroma_ + int64_t{y / 2} * frames_.chroma_pitch + x);
  }

  // Four pixels from a multiple of four on, a word each. Needs has_words.
  WS_DEVICE uint4 four(int y, int x) const {
    const uchar4 luma = __ldg(reinterpret_cast<const uchar4*>(luma_ + y * frames_.strides[1] + x));
    const uchar4 uv =
        __ldg(reinterpret_cast<const uchar4*>(chroma_ + int64_t{y / 2} * frames_.chroma_pitch + x));
    return {rgba(luma.x, uv.x, uv.y), rgba(luma.y, uv.x, uv.y), rgba(luma.z, uv.z, uv.w),
            rgba(luma.w, uv.z, uv.w)};
  }

 private:
  WS_DEVICE uint32_t rgba(int luma, int u, int v) const {
    const int grey = larger(luma - matrix_.black, 0) * matrix_.luma + (1 << YuvMatrix::kShift) / 2;
    const auto level = [&](int tint) { return (grey + tint) >> YuvMatrix::kShift; };
    u -= 128;
    v -= 128;
    return ptx::pack_saturated(level(matrix_.red_v * v),
                               level(matrix_.green_u * u + matrix_.green_v * v),
                               ptx::pack_saturated(level(matrix_.blue_u * u), 255));
  }

  const Frames& frames_;
  const YuvMatrix& matrix_;
  const uint8_t* luma_;
  const uint8_t* chroma_;
};

// Calls body(the reader's tag).
template <class Body>
Status dispatch_plain(DType dtype, Body body) {
  return dtype == kBytes            ? body(Tag<PlainReader<uint8_t>>{})
         : dtype == DType::kFloat16 ? body(Tag<PlainReader<Half>>{})
                                    : body(Tag<PlainReader<float>>{});
}

WS_DEVICE void write(const Target& target, int64_t image, int y, int x, const Pixel& pixel) {
  const int64_t first = image * target.strides[0] + y * target.strides[1] + x * target.strides[2];
  const auto store = [&](auto* data, auto convert) {
#pragma unroll
    for (int c = 0; c < kMostChannels; ++c) {
      const float value = pixel.channels[c] * target.scale[c] + target.shift[c];
      if (c < target.channels) data[first + c * target.strides[3]] = convert(value);
    }
  };
  if (target.dtype == kBytes) {
    store(static_cast<uint8_t*>(target.data), [](float value) { return byte_of(value); });
  } else if (target.dtype == DType::kFloat16) {
    store(static_cast<Half*>(target.data), [](float value) { return from_float<Half>(value); });
  } else if (target.dtype == DType::kBFloat16) {
    store(static_cast<BFloat16*>(target.data),
          [](float value) { return from_float<BFloat16>(value); });
  } else {
    store(static_cast<float*>(target.data), [](float value) { return value; });
  }
}

}  // namespace warpsmith::image
