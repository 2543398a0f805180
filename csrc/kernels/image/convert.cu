// Colour formats. A thread takes a pixel in each of several rows or, with bytes, four pixels, which
// are whole words in every format. Memory is the limit.
#include "kernels/image/pixels.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {

WS_DEVICE float luma_of(const ConvertProblem& problem, const Pixel& pixel) {
  const float* levels = pixel.channels;
  return problem.luma[0] * levels[0] + problem.luma[1] * levels[1] + problem.luma[2] * levels[2];
}

// Calls write(y, x, read(y, x)) for this thread's places in the tile, with all the reads first.
template <class Read, class Write>
WS_DEVICE void for_own_places(const Tile& tile, int width, Read read, Write write) {
  const int row = threadIdx.x / kWarpSize;
  const int column = threadIdx.x % kWarpSize * width;
  if (column >= tile.width) return;
  decltype(read(0, 0)) values[kConvertRows];
#pragma unroll
  for (int i = 0; i < kConvertRows; ++i)
    values[i] =
        read(tile.top + smaller(row * kConvertRows + i, tile.height - 1), tile.left + column);
#pragma unroll
  for (int i = 0; i < kConvertRows; ++i) {
    if (row * kConvertRows + i < tile.height)
      write(tile.top + row * kConvertRows + i, tile.left + column, values[i]);
  }
}

template <class Reader>
__global__ void __launch_bounds__(kThreads)
    convert_pixels(const __grid_constant__ ConvertProblem problem) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const Reader reader(problem, problem.frames, tile.image);
  for_own_places(tile, 1, reader, [&](int y, int x, Pixel pixel) {
    const auto [first, second, third, alpha] = pixel.channels;
    if (problem.target.channels > 1) {
      if (problem.swaps) pixel = {{third, second, first, alpha}};
    } else if (problem.frames.channels > 1) {
      pixel.channels[0] = luma_of(problem, pixel);
    }
    write(problem.target, tile.image, y, x, pixel);
  });
}

// Four pixels as RGBA words. 0 channels stand for NV12.
template <int Channels>
WS_DEVICE uint4 read_four(const ConvertProblem& problem, int64_t image, int y, int x) {
  const Frames& frames = problem.frames;
  if constexpr (Channels == 0) {
    return Nv12Reader(problem, frames, image).four(y, x);
  } else {
    const auto* first = reinterpret_cast<const uint32_t*>(static_cast<const uint8_t*>(frames.data) +
                                                          image * frames.strides[0] +
                                                          y * frames.strides[1] + x * Channels);
    uint32_t words[Channels];
#pragma unroll
    for (int i = 0; i < Channels; ++i) words[i] = __ldg(first + i);
    const auto pixel = [&](int i) {
      const auto byte = [&](int c) {
        const int place = i * Channels + c % Channels;
        return words[place / 4] >> 8 * (place % 4);
      };
      return Channels == 4 ? words[i % Channels] : word_of(byte(0), byte(1), byte(2), 255);
    };
    return {pixel(0), pixel(1), pixel(2), pixel(3)};
  }
}

template <int Channels>
__global__ void __launch_bounds__(kThreads)
    convert_words(const __grid_constant__ ConvertProblem problem) {
  const Target& target = problem.target;
  const Tile tile = problem.tiles.at(blockIdx.x, target);
  const auto read = [&](int y, int x) { return read_four<Channels>(problem, tile.image, y, x); };
  for_own_places(tile, 4, read, [&](int y, int x, uint4 four) {
    auto* words = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(target.data) +
                                              tile.image * target.strides[0] +
                                              y * target.strides[1] + x * target.channels);
    if (target.channels == 1) {
      const auto grey = [&](uint32_t pixel) { return byte_of(luma_of(problem, unpacked(pixel))); };
      words[0] = word_of(grey(four.x), grey(four.y), grey(four.z), grey(four.w));
      return;
    }
    const uint32_t order = problem.swaps ? 0x3012 : 0x3210;
    four = {__byte_perm(four.x, 0, order), __byte_perm(four.y, 0, order),
            __byte_perm(four.z, 0, order), __byte_perm(four.w, 0, order)};
    if (target.channels == 4) {
      *reinterpret_cast<uint4*>(words) = four;
    } else {
      store_without_alpha(words, four);
    }
  });
}

Status launch(const ConvertPlan& plan, void* /*workspace*/, Stream stream) {
  const ConvertProblem& problem = plan.problem;
  const LaunchShape shape{problem.tiles.count, kThreads};
  const bool is_nv12 = problem.frames.chroma != nullptr;
  if (plan.variant == ConvertVariant::kWords) {
    const int channels = problem.frames.channels;
    const auto kernel = is_nv12         ? convert_words<0>
                        : channels == 1 ? convert_words<1>
                        : channels == 3 ? convert_words<3>
                                        : convert_words<4>;
    return launch_kernel("image::words", kernel, shape, stream, problem);
  }
  const auto run = [&](auto reader) {
    return launch_kernel("image::pixels", convert_pixels<typename decltype(reader)::Type>, shape,
                         stream, problem);
  };
  return is_nv12 ? run(Tag<Nv12Reader>{}) : dispatch_plain(problem.target.dtype, run);
}

}  // namespace warpsmith::image
