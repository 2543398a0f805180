// The weights that take a tile's outputs straight from the camera's pixels, in shared memory.
//
// An output has weights in a box of the source that is one step wide. They are kept by the source
// pixel's place, modulo the box's size. So a pixel has the same offset in every box, and a lane of
// a product always reads the same chunk of a line.
#pragma once

#include "device/block.cuh"
#include "kernels/image/footprint.h"
#include "kernels/image/sampling.cuh"

namespace warpsmith::image {

// A row and a column in one word, so that one subtraction compares both.
WS_DEVICE uint32_t place_of(int y, int x) {
  return y << 16 | x;
}

struct alignas(16) Box {
  uint32_t first;  // its column starts a chunk
  uint32_t last;   // of the places at which four pixels begin
  int rows;
  float share;  // of a whole output, for each unit of the filter's weight; 0 if it is not wanted

  WS_DEVICE int top() const { return static_cast<int>(first >> 16); }
  WS_DEVICE int left() const { return static_cast<int>(first & 0xffff); }
  // Has one of kOutside's bits, unless the four pixels from there on lie in the box.
  WS_DEVICE uint32_t margins(uint32_t place) const { return (place - first) | (last - place); }
  static constexpr uint32_t kOutside = 0x80008000;
};

// The part of the source that holds all of a tile's boxes.
struct Extent {
  Span down;
  Span across;
};

class ComposedWeights {
 public:
  // What an output's weights add up to. Each tap may round up by a half, and must not carry.
  static constexpr float kWhole = 0xffff - kMostComposedTaps / 2;

  WS_DEVICE ComposedWeights(const ResampleProblem& problem, const Source& source)
      : problem_(problem), source_(source), header_(*dynamic_shared<Header>()) {}

  WS_DEVICE const Box& box(int output) const { return header_.boxes[output]; }
  WS_DEVICE const Extent& extent() const { return header_.extent; }
  // Four chunks for each output.
  WS_DEVICE uint4* line(int y) const {
    return dynamic_shared<uint4>() + ComposedLayout::kHeaderBytes / kVectorBytes +
           (y & (problem_.rows - 1)) * kComposedOutputs * 4;
  }

  // By the whole block. False if a weight lies outside its box.
  WS_DEVICE bool compute(const Tile& tile) const {
    const int warp = threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    static_assert(kComposedOutputs == kWarpSize && kComposedThreads == 4 * kComposedOutputs);
    if (warp < 2) describe(tile, lane, warp == 0);
    if (warp == 2 && lane == 0) header_.down = Ramp::of(source_.down, tile.top, tile.height);
    if (warp == 3 && lane == 0) header_.across = Ramp::of(source_.across, tile.left, tile.width);
    for (int y = 0; y < problem_.rows; ++y) line(y)[threadIdx.x] = {};
    __syncthreads();
    return __syncthreads_and(extent().across.count <= problem_.steps_across * kStepPixels &&
                             scatter());
  }

 private:
  // The straightened pixels of a tile along one axis, and where they lie among its outputs.
  struct Ramp {
    Span span;
    float start;
    float step;

    static WS_DEVICE Ramp of(const Axis& axis, int first_output, int outputs) {
      const Span span = axis.span(first_output, outputs);
      const double step = 1 / axis.scale;
      const double start = (span.first + 0.5) * step - 0.5 - axis.offset - first_output;
      return {span, static_cast<float>(start), static_cast<float>(step)};
    }

    // A linear filter that shrinks is bilinear sampling turned round.
    WS_DEVICE Pair outputs_around(int pixel, int outputs) const {
      return Pair::inside(start + static_cast<float>(pixel) * step, outputs);
    }
  };

  struct Header {
    Box boxes[kComposedOutputs];
    Extent extent;
    Ramp down;
    Ramp across;
  };
  static_assert(sizeof(Header) <= ComposedLayout::kHeaderBytes);

  // The smallest span that holds both. One of no pixels holds nothing.
  struct Hull {
    using State = Span;
    static WS_DEVICE Span merge(Span a, Span b) {
      const int first = smaller(a.first, b.first);
      return a.count == 0 ? b : b.count == 0 ? a : Span{first, larger(a.end(), b.end()) - first};
    }
  };

  // One warp places the boxes, while another finds their shares.
  WS_DEVICE void describe(const Tile& tile, int output, bool places) const {
    const int y = tile.top + output / kBandOutputs;
    const int x = tile.left + output % kBandOutputs;
    const bool is_wanted = y < problem_.target.height && x < problem_.target.width &&
                           !source_.down.is_padding(y) && !source_.across.is_padding(x);
    const Window down = source_.down.window(y);
    const Window across = source_.across.window(x);
    Box& box = header_.boxes[output];
    if (!places) {
      box.share = is_wanted ? kWhole / (down.total() * across.total()) : 0;
      return;
    }
    const auto sampled = [&](float least, float most, int size, int alignment, int room) {
      const int first = Pair::inside(least, size).first & -alignment;
      const int count = larger(Pair::inside(most, size).first - first, 0) + 2;
      return Span{first, is_wanted ? smaller(count, room) : 0};
    };
    const Frames& frames = source_.frames;
    const auto [least, most] =
        Footprint(problem_.lens, problem_.lens.zoom_for(frames), down, across);
    const Span rows = sampled(least.y, most.y, frames.height, 1, problem_.rows);
    const Span columns = sampled(least.x, most.x, frames.width, kChunkPixels, kStepPixels);
    box.first = place_of(rows.first, columns.first);
    box.last = place_of(rows.end() - 2, columns.end() - 2);
    box.rows = rows.count;
    const Extent extent{warp_reduce<Hull>(rows), warp_reduce<Hull>(columns)};
    if (output == 0) header_.extent = extent;
  }

  WS_DEVICE bool scatter() const {
    const Ramp down = header_.down;
    const Ramp across = header_.across;
    const int left = extent().across.first;
    const Zoom zoom = problem_.lens.zoom_for(source_.frames);
    const int width = across.span.count;
    const int2 stride{kComposedThreads % width, kComposedThreads / width};
    uint32_t margins = 0;
    for (int x = threadIdx.x % width, y = threadIdx.x / width; y < down.span.count;) {
      const Point point = problem_.lens.source_of(down.span.first + y, across.span.first + x, zoom);
      margins |= hand_out(point, down.outputs_around(y, kComposedRows),
                          across.outputs_around(x, kBandOutputs), left);
      const bool wraps = x + stride.x >= width;
      x += stride.x - (wraps ? width : 0);
      y += stride.y + (wraps ? 1 : 0);
    }
    return (margins & Box::kOutside) == 0;
  }

  // A straightened pixel gives its four source pixels to the four outputs around it. The sums are
  // integers, so their order does not matter. Returns the margins of all the boxes that it met.
  WS_DEVICE uint32_t hand_out(Point point, const Pair& down, const Pair& across, int left) const {
    const Pair rows = Pair::inside(point.y, source_.frames.height);
    const Pair columns = Pair::inside(point.x, source_.frames.width);
    const int output = down.first * kBandOutputs + across.first;
    const uint32_t x = columns.first - left;
    const auto word = [&](int row, uint32_t column) {
      const uint32_t own = output * kStepPixels + column % kStepPixels;
      return reinterpret_cast<uint32_t*>(line(rows.first + row)) + own / 2;
    };
    uint32_t* const words[2][2] = {{word(0, x), word(0, x + 1)}, {word(1, x), word(1, x + 1)}};
    uint32_t margins = 0;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int further = corner / 2 * kBandOutputs + corner % 2;
      const Box box = header_.boxes[output + further];
      const float share = down.weights[corner / 2] * across.weights[corner % 2] * box.share;
      const uint32_t pairs[2] = {columns.fixed(share * rows.weights[0]),
                                 columns.fixed(share * rows.weights[1])};
      if ((pairs[0] | pairs[1]) == 0) continue;
      margins |= box.margins(place_of(rows.first, columns.first));
#pragma unroll
      for (int row = 0; row < 2; ++row)
        atomicAdd(words[row][0] + further * kStepPixels / 2, pairs[row] << x % 2 * 16);
      if (x % 2 == 0) continue;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        atomicAdd(words[row][1] + further * kStepPixels / 2, pairs[row] >> 16);
    }
    return margins;
  }

  const ResampleProblem& problem_;
  const Source& source_;
  Header& header_;
};

}  // namespace warpsmith::image
