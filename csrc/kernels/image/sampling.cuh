// Reading between pixels, bilinearly. What lies outside the image, or at no number, is 0.
#pragma once

#include "kernels/image/pixels.cuh"

namespace warpsmith::image {

// The first of the two pixels around a position on one axis, and the second one's weight.
struct Between {
  int first;
  float fraction;

  WS_DEVICE Between(float position, int size) {
    // fmaxf also turns NaN into a place outside.
    position = fminf(fmaxf(position, -2), static_cast<float>(size));
    first = __float2int_rd(position);
    fraction = position - static_cast<float>(first);
  }
};

class Sampler {
 public:
  WS_DEVICE Sampler(Point point, const Frames& frames)
      : frames_(frames), down_(point.y, frames.height), across_(point.x, frames.width) {}

  template <class Reader>
  WS_DEVICE Pixel operator()(const Reader& reader) const {
    Pixel sum{};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int y = down_.first + corner / 2;
      const int x = across_.first + corner % 2;
      const float weight = (corner / 2 ? down_.fraction : 1 - down_.fraction) *
                           (corner % 2 ? across_.fraction : 1 - across_.fraction);
      if (y >= 0 && y < frames_.height && x >= 0 && x < frames_.width)
        sum.add(reader(y, x), weight);
    }
    return sum;
  }

 private:
  const Frames& frames_;
  Between down_;
  Between across_;
};

// The straightened image, which exists only as it is read.
template <class Reader>
class LensReader {
 public:
  static constexpr bool kReadsBytes = Reader::kReadsBytes;

  WS_DEVICE LensReader(const ResampleProblem& problem, const Frames& frames, int64_t image)
      : reader_(problem, frames, image),
        frames_(frames),
        lens_(problem.lens),
        zoom_(lens_.zoom_for(frames)) {}

  WS_DEVICE Pixel operator()(int y, int x) const {
    const Pixel pixel = Sampler(lens_.source_of(y, x, zoom_), frames_)(reader_);
    return kReadsBytes ? rounded(pixel) : pixel;
  }

 private:
  Reader reader_;
  const Frames& frames_;
  const Lens& lens_;
  Zoom zoom_;
};

// The same two pixels, with both weights.
struct Pair {
  int first;
  float weights[2];

  // At an edge the pair moves inside, and a pixel that should not count gets no weight.
  static WS_DEVICE Pair inside(float position, int size) {
    const float first = fminf(fmaxf(floorf(position), 0), static_cast<float>(size - 2));
    const float distance = position - first;
    return {static_cast<int>(first),
            {__saturatef(1 - fabsf(distance)), __saturatef(1 - fabsf(distance - 1))}};
  }

  // Their parts of `whole`, rounded, in the halves of a word.
  WS_DEVICE uint32_t fixed(float whole) const {
    return __byte_perm(__float_as_uint(whole * weights[0] + kWholeNumbers),
                       __float_as_uint(whole * weights[1] + kWholeNumbers), 0x5410);
  }
};

// For RGB bytes that have words, and two rows or more. All that depends on the place is worked out
// once, so that each further image costs six loads, four shuffles and six dot products.
class WordSampler {
 public:
  static constexpr int kShift = 16;

  struct Words {
    uint32_t rows[2][3];
  };

  WS_DEVICE WordSampler(Point point, const Frames& frames) {
    const Pair down = Pair::inside(point.y, frames.height);
    const Pair across = Pair::inside(point.x, frames.width);
    const uint32_t byte = 3 * across.first;
    const uint32_t skew = byte % 4;
    pitch_ = static_cast<uint32_t>(frames.strides[1]) / 4;
    word_ = down.first * pitch_ + byte / 4;
    last_word_ = (frames.height - 1) * pitch_;
    // Six bytes lie in two words, or else the blue ones lie in the second and a third.
    reaches_third_ = skew == 3;
    red_green_ = 0x4130 + 0x1111 * skew;
    blue_ = (0x52 + 0x11 * skew) & 0x77;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      weights_[row] = across.fixed(down.weights[row] * ((1 << kShift) - 1));
  }

  // A place that will be read soon, if the reader is walking down.
  WS_DEVICE const uint32_t* below(const uint32_t* image, int rows) const {
    return image + smaller(word_ + rows * pitch_, last_word_);
  }

  WS_DEVICE Words load(const uint32_t* image) const {
    Words words;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t* first = image + (word_ + row * pitch_);
      words.rows[row][0] = __ldg(first);
      words.rows[row][1] = __ldg(first + 1);
      words.rows[row][2] = ptx::load_if(reaches_third_, first + 2);
    }
    return words;
  }

  // Adds the three levels, times 2^kShift.
  WS_DEVICE void accumulate(const Words& words, uint32_t (&sums)[3]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto& [first, second, third] = words.rows[row];
      const uint32_t red_green = __byte_perm(first, second, red_green_);
      const uint32_t blue = __byte_perm(reaches_third_ ? third : first, second, blue_);
      sums[0] = __dp2a_lo(weights_[row], red_green, sums[0]);
      sums[1] = __dp2a_hi(weights_[row], red_green, sums[1]);
      sums[2] = __dp2a_lo(weights_[row], blue, sums[2]);
    }
  }

  // Rounded, in a word's three low bytes.
  WS_DEVICE uint32_t pixel(const Words& words) const {
    constexpr uint32_t kHalf = (1 << kShift) / 2;
    uint32_t sums[3] = {kHalf, kHalf, kHalf};
    accumulate(words, sums);
    return __byte_perm(__byte_perm(sums[0], sums[1], 0x62), sums[2], 0x7610);
  }

 private:
  uint32_t pitch_;
  uint32_t word_;
  uint32_t last_word_;
  bool reaches_third_;
  uint32_t red_green_;
  uint32_t blue_;
  uint32_t weights_[2];
};

// As LensReader, for what WordSampler takes.
class WordLensReader {
 public:
  static constexpr bool kReadsBytes = true;

  WS_DEVICE WordLensReader(const ResampleProblem& problem, const Frames& frames, int64_t image)
      : first_(static_cast<const uint32_t*>(frames.data) + image * (frames.strides[0] / 4)),
        frames_(frames),
        lens_(problem.lens),
        zoom_(lens_.zoom_for(frames)) {}

  WS_DEVICE Pixel operator()(int y, int x) const {
    const WordSampler sampler(lens_.source_of(y, x, zoom_), frames_);
    return unpacked(sampler.pixel(sampler.load(first_)));
  }

 private:
  const uint32_t* first_;
  const Frames& frames_;
  const Lens& lens_;
  Zoom zoom_;
};

}  // namespace warpsmith::image
