// Step 4, through a lens: undistorting and shrinking are both linear, so together they are one
// filter, with other weights at each output. A block works those out once for its tile. Each image
// of the batch then costs only its loads and a few products on the tensor cores.
//
// A product has 8 outputs' weights on the left, and 32 pixels of a row of 8 images on the right.
// Weights have 16 bits and the tensor cores take 8, so the high bytes are 8 further rows.
#include "device/ptx/async_copy.cuh"
#include "kernels/image/band.cuh"
#include "kernels/image/footprint.h"
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {
namespace {

constexpr int kWarpsOfBlock = kComposedThreads / kWarpSize;
// What an output's weights add up to. Each tap may round up by a half, and must not carry.
constexpr float kWhole = 0xffff - kMostComposedTaps / 2;

// The source pixels for which an output has weights.
struct alignas(16) Box {
  int top;
  int left;  // the start of a chunk
  uint16_t rows;
  uint16_t columns;
  float share;  // of kWhole, for each unit of the filter's weight; 0 if the output is not wanted
};

// The smallest span that holds both. One of no pixels holds nothing.
struct Hull {
  using State = Span;
  static WS_DEVICE Span merge(Span a, Span b) {
    const int first = smaller(a.first, b.first);
    return a.count == 0 ? b : b.count == 0 ? a : Span{first, larger(a.end(), b.end()) - first};
  }
};

// A tile's weights in shared memory: a box for each output, row after row.
class Weights {
 public:
  WS_DEVICE Weights(const ResampleProblem& problem, const Source& source, const Tile& tile)
      : problem_(problem),
        source_(source),
        tile_(tile),
        layout_(problem),
        zoom_(problem.lens.zoom_for(source.frames)),
        boxes_(dynamic_shared<Box>()) {}

  WS_DEVICE const Box& box(int output) const { return boxes_[output]; }
  WS_DEVICE uint4* chunks(int output) const {
    return dynamic_shared<uint4>() + (layout_.weights + output * layout_.box_pitch) / kVectorBytes;
  }

  // Needs a barrier after it.
  WS_DEVICE void clear_and_place() const {
    if (threadIdx.x < kComposedOutputs) boxes_[threadIdx.x] = box_for(threadIdx.x);
    for (int i = threadIdx.x; i < kComposedOutputs * layout_.box_pitch / kVectorBytes;
         i += kComposedThreads) {
      chunks(0)[i] = {};
    }
  }

  // Each straightened pixel hands its four source pixels to the four outputs around it. The sums
  // are integers, so their order does not matter. False if one of this thread's missed its box.
  WS_DEVICE bool scatter() const {
    const Line down(source_.down, tile_.top, tile_.height);
    const Line across(source_.across, tile_.left, tile_.width);
    bool fits = true;
    for (int i = threadIdx.x; i < down.span.count * across.span.count; i += kComposedThreads) {
      const int y = i / across.span.count;
      const int x = i % across.span.count;
      const Point point =
          problem_.lens.source_of(down.span.first + y, across.span.first + x, zoom_);
      const Pair rows = Pair::inside(point.y, source_.frames.height);
      const Pair columns = Pair::inside(point.x, source_.frames.width);
      const Pair above = down.outputs_around(y, kComposedRows);
      const Pair beside = across.outputs_around(x, kBandOutputs);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        fits &= add((above.first + corner / 2) * kBandOutputs + beside.first + corner % 2,
                    above.weights[corner / 2] * beside.weights[corner % 2], rows, columns);
      }
    }
    return fits;
  }

 private:
  // The straightened pixels of a tile along one axis, and where they lie among its outputs.
  struct Line {
    Span span;
    float start;
    float step;

    WS_DEVICE Line(const Axis& axis, int first_output, int outputs)
        : span(axis.span(first_output, outputs)) {
      const double inverse = 1 / axis.scale;
      start = static_cast<float>((span.first + 0.5) * inverse - 0.5 - axis.offset - first_output);
      step = static_cast<float>(inverse);
    }

    // A linear filter that shrinks is bilinear sampling turned round.
    WS_DEVICE Pair outputs_around(int pixel, int outputs) const {
      return Pair::inside(start + static_cast<float>(pixel) * step, outputs);
    }
  };

  WS_DEVICE Box box_for(int output) const {
    const int y = tile_.top + output / kBandOutputs;
    const int x = tile_.left + output % kBandOutputs;
    if (y >= problem_.target.height || x >= problem_.target.width || source_.down.is_padding(y) ||
        source_.across.is_padding(x)) {
      return {};
    }
    const Window down = source_.down.window(y);
    const Window across = source_.across.window(x);
    const Footprint footprint(problem_.lens, zoom_, down, across);
    const int top = Pair::inside(footprint.least.y, source_.frames.height).first;
    const int left = Pair::inside(footprint.least.x, source_.frames.width).first & -kChunkPixels;
    const int rows = Pair::inside(footprint.most.y, source_.frames.height).first + 2 - top;
    const int columns = Pair::inside(footprint.most.x, source_.frames.width).first + 2 - left;
    return {top, left, static_cast<uint16_t>(smaller(larger(rows, 2), problem_.box_rows)),
            static_cast<uint16_t>(smaller(larger(columns, 2), problem_.box_chunks * kChunkPixels)),
            kWhole / (down.total() * across.total())};
  }

  WS_DEVICE bool add(int output, float weight, const Pair& rows, const Pair& columns) const {
    const Box box = boxes_[output];
    uint32_t pairs[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      pairs[row] = columns.fixed(weight * box.share * rows.weights[row]);
    if ((pairs[0] | pairs[1]) == 0) return true;
    const uint32_t y = rows.first - box.top;
    const uint32_t x = columns.first - box.left;
    if (y >= box.rows - 1U || x >= box.columns - 1U) return false;
    const int pitch = problem_.box_chunks * kChunkPixels / 2;
    uint32_t* word = reinterpret_cast<uint32_t*>(chunks(output)) + y * pitch + x / 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      atomicAdd(word + row * pitch, pairs[row] << x % 2 * 16);
      if (x % 2 == 1) atomicAdd(word + row * pitch + 1, pairs[row] >> 16);
    }
    return true;
  }

  const ResampleProblem& problem_;
  const Source& source_;
  const Tile& tile_;
  ComposedLayout layout_;
  Zoom zoom_;
  Box* boxes_;
};

// A warp's ring of source rows, each from kComposedImages images.
class Stages {
 public:
  WS_DEVICE Stages(const ResampleProblem& problem, const Frames& frames, Span down, Span across,
                   int64_t image)
      : frames_(frames), rows_(down.count), pitch_(ComposedLayout(problem).stage_pitch) {
    const int first = 3 * across.first & -kVectorBytes;
    skew_ = 3 * across.first - first;
    bytes_ = 3 * across.end() - first;
    next_ = static_cast<const char*>(frames.data) + image * frames.strides[0] +
            down.first * frames.strides[1] + first;
    ring_ = dynamic_shared<char>() + ComposedLayout(problem).stages +
            threadIdx.x / kWarpSize * kComposedStages * kComposedImages * pitch_;
#pragma unroll 1
    for (int row = 0; row < kComposedStages - 1; ++row) request(row);
  }

  // Waits for a row, and returns its first pixel in image lane / 4.
  WS_DEVICE const char* take(int row) {
    ptx::wait_for_copy_groups<kComposedStages - 2>();
    __syncwarp();
    request(row + kComposedStages - 1);
    return stage(row) + threadIdx.x % kWarpSize / 4 * pitch_ + skew_;
  }

 private:
  WS_DEVICE char* stage(uint32_t row) const {
    return ring_ + row % kComposedStages * kComposedImages * pitch_;
  }

  WS_DEVICE void request(int row) {
#pragma unroll 1
    for (int byte = threadIdx.x % kWarpSize * kVectorBytes; byte < bytes_ && row < rows_;
         byte += kWarpSize * kVectorBytes) {
#pragma unroll
      for (int i = 0; i < kComposedImages; ++i) {
        ptx::copy_async(reinterpret_cast<uint4*>(stage(row) + i * pitch_ + byte),
                        reinterpret_cast<const uint4*>(next_ + i * frames_.strides[0] + byte));
      }
    }
    ptx::commit_copies();
    next_ += frames_.strides[1];
  }

  const Frames& frames_;
  int rows_;
  int pitch_;
  int skew_;
  int bytes_;
  const char* next_;
  char* ring_;
};

// A lane's part of the tile: column lane / 4, of images 2 (lane % 4) and the next.
class Sums {
 public:
  WS_DEVICE Sums(const ResampleProblem& problem, const Weights& weights, Span down, Span across)
      : box_chunks_(problem.box_chunks), steps_((across.count + kStepPixels - 1) / kStepPixels) {
#pragma unroll
    for (int r = 0; r < kComposedRows; ++r) {
      const int output = r * kBandOutputs + threadIdx.x % kWarpSize / 4;
      const Box box = weights.box(output);
      rows_[r] = {box.top - down.first, box.rows};
      chunk_[r] = (across.first - box.left) / kChunkPixels + threadIdx.x % 4;
      weights_[r] = weights.chunks(output) - rows_[r].first * box_chunks_ + chunk_[r];
    }
  }

  WS_DEVICE void add(int row, const char* pixels) {
    bool is_open[kComposedRows];
    uint32_t chunks[kComposedRows];
#pragma unroll
    for (int r = 0; r < kComposedRows; ++r) {
      chunks[r] = static_cast<uint32_t>(row - rows_[r].first) < rows_[r].count ? box_chunks_ : 0;
      is_open[r] = __any_sync(0xffffffffU, chunks[r] > 0);
    }
    const auto* words = reinterpret_cast<const uint2*>(pixels) + threadIdx.x % 4 * 3;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, words += 3 * 4) {
      uint32_t early[3] = {words[0].x, words[0].y, words[1].x};
      uint32_t late[3] = {words[1].y, words[2].x, words[2].y};
      split_channels(early);
      split_channels(late);
#pragma unroll
      for (int r = 0; r < kComposedRows; ++r) {
        if (!is_open[r]) continue;
        const bool is_in_box = static_cast<uint32_t>(chunk_[r] + 4 * step) < chunks[r];
        const uint4 eight = is_in_box ? weights_[r][row * box_chunks_ + 4 * step] : uint4{};
        const uint32_t bytes[4] = {
            __byte_perm(eight.x, eight.y, 0x6420), __byte_perm(eight.x, eight.y, 0x7531),
            __byte_perm(eight.z, eight.w, 0x6420), __byte_perm(eight.z, eight.w, 0x7531)};
#pragma unroll
        for (int c = 0; c < 3; ++c) ptx::mma_unsigned(sums_[r][c], bytes, early[c], late[c]);
      }
    }
  }

  WS_DEVICE Pixel pixel(int r, int image) const {
    const auto level = [&](int c) {
      return static_cast<float>(sums_[r][c][image] + 256 * sums_[r][c][2 + image]) * (1 / kWhole);
    };
    return rounded({{level(0), level(1), level(2)}});
  }

 private:
  int box_chunks_;
  int steps_;
  Span rows_[kComposedRows];
  int chunk_[kComposedRows];  // of the box, that the lane meets at the first step
  const uint4* weights_[kComposedRows];
  int sums_[kComposedRows][3][4] = {};
};

// For a tile that the lens bends more than selection saw at the places that it tried.
WS_DEVICE void tap_by_tap(const ResampleProblem& problem, const Source& source, const Tile& tile) {
  const int outputs = tile.height * tile.width;
  for (int64_t i = threadIdx.x; i < problem.images * outputs; i += kComposedThreads) {
    const int output = static_cast<int>(i % outputs);
    const int y = tile.top + output / tile.width;
    const int x = tile.left + output % tile.width;
    const WordLensReader reader(problem, source.frames, i / outputs);
    const Pixel sum =
        from_every_tap(reader, source.frames, source.down.window(y), source.across.window(x), 0, 1);
    write_or_pad(problem, source, i / outputs, y, x, rounded(sum));
  }
}

}  // namespace

__global__ void __launch_bounds__(kComposedThreads, 4)
    composed(const __grid_constant__ ResampleProblem problem,
             const __grid_constant__ Source source) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const int lane = threadIdx.x % kWarpSize;
  const Weights weights(problem, source, tile);
  weights.clear_and_place();
  __syncthreads();

  static_assert(kComposedOutputs == kWarpSize);
  const Box box = weights.box(lane);
  const Span down = warp_reduce<Hull>({box.top, box.rows});
  const Span across = warp_reduce<Hull>({box.left, box.columns});
  if (!__syncthreads_and(across.count <= problem.columns && weights.scatter()))
    return tap_by_tap(problem, source, tile);

  for (int64_t first = threadIdx.x / kWarpSize * kComposedImages; first < problem.images;
       first += kWarpsOfBlock * kComposedImages) {
    // The last images of a batch are made twice, if they do not fill a product.
    const int64_t image = smaller(first, problem.images - kComposedImages);
    Stages stages(problem, source.frames, down, across, image);
    Sums sums(problem, weights, down, across);
#pragma unroll 1
    for (int row = 0; row < down.count; ++row) sums.add(row, stages.take(row));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kComposedRows; ++i) {
      if (i / 2 < tile.height && lane / 4 < tile.width)
        write_or_pad(problem, source, image + lane % 4 * 2 + i % 2, tile.top + i / 2,
                     tile.left + lane / 4, sums.pixel(i / 2, i % 2));
    }
  }
}

Status launch_composed(const ResamplePlan& plan, Stream stream) {
  return launch_kernel("image::composed", composed,
                       {plan.problem.tiles.count, kComposedThreads, plan.shared_bytes}, stream,
                       plan.problem, plan.sources[0]);
}

}  // namespace warpsmith::image
