// Step 2: one axis at a time, so that each source pixel is read once.
//
// A thread walks down one source column and keeps a sum for each output row whose window is open:
// two with a linear filter, four with a cubic. When a window closes, the block puts that line in
// shared memory and filters it across. Reading once matters most through a lens, where each pixel
// is itself four.
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {

// A column of one image.
template <class Reader>
struct PixelColumn {
  static constexpr int kImages = 1;
  static constexpr int kChannels = kMostChannels;
  static constexpr int kOpenWindows = 4;
  static constexpr int kRowsAtOnce = 2;
  static constexpr int kBlocksAnSm = 3;
  static constexpr bool kReadsBytes = Reader::kReadsBytes;
  static constexpr float kUnit = 1;

  Reader reader;

  WS_DEVICE PixelColumn(const ResampleProblem& problem, const Frames& frames, int64_t image)
      : reader(problem, frames, image) {}

  template <class Visit>
  WS_DEVICE void read(int y, int x, Visit visit) const {
    visit(0, reader(y, x));
  }
};

// The same straightened column of several images, for one evaluation of the lens.
template <int Images, bool IsSimplePinhole = false>
struct LensColumn {
  static constexpr int kImages = Images;
  static constexpr int kChannels = 3;
  static constexpr int kOpenWindows = 2;
  static constexpr int kRowsAtOnce = 1;
  // Of the prefetch, which takes 6% off on an H100. 2 does as well, and 8 nothing.
  static constexpr int kRowsAhead = 4;
  static constexpr int kBlocksAnSm = Images > 4 ? 2 : Images > 1 ? 3 : 4;
  static constexpr bool kReadsBytes = true;
  // The bits of an integer below 2^24 are that number times 2^-149 as a float. So the samples need
  // no conversion, if the weights down and across are each this much larger.
  static constexpr float kUnit = 0x1.6a09e6p66F;
  static_assert(149 - WordSampler::kShift == 2 * 66 + 1);

  const Frames& frames;
  const Lens& lens;
  Zoom zoom;
  const uint32_t* images[Images];
  const uint32_t* own_image;

  WS_DEVICE LensColumn(const ResampleProblem& problem, const Frames& frames, int64_t first)
      : frames(frames), lens(problem.lens), zoom(lens.zoom_for(frames)) {
    const auto start_of = [&](int i) {
      return ptx::opaque(static_cast<const uint32_t*>(frames.data) +
                         (first + i) * (frames.strides[0] >> 2));
    };
#pragma unroll
    for (int i = 0; i < Images; ++i) images[i] = start_of(i);
    own_image = start_of(threadIdx.x % Images);
  }

  template <class Visit>
  WS_DEVICE void read(int y, int x, Visit visit) const {
    const WordSampler sampler(lens.source_of<IsSimplePinhole>(y, x, zoom), frames);
    // Each lane asks L2 for one image's later row. Otherwise every row would wait for memory.
    ptx::prefetch_to_l2(sampler.below(own_image, kRowsAhead));
    WordSampler::Words words[Images];
#pragma unroll
    for (int i = 0; i < Images; ++i) words[i] = sampler.load(images[i]);
#pragma unroll
    for (int i = 0; i < Images; ++i) {
      uint32_t sums[3] = {};
      sampler.accumulate(words[i], sums);
      visit(i, {{__uint_as_float(sums[0]), __uint_as_float(sums[1]), __uint_as_float(sums[2])}});
    }
  }
};

// The windows and weights of a tile's outputs along one axis, in shared memory.
struct Taps {
  Span* spans;
  float* weights;
  int pitch;

  WS_DEVICE void fill(const Axis& axis, int first_output, int output, float unit) const {
    const Window window = axis.window(first_output + output);
    const float share = unit / window.total();
    spans[output] = window;
    for (int tap = 0; tap < window.count; ++tap)
      weights[output * pitch + tap] = window.weight(tap) * share;
  }
};

template <class Column, int Capacity>
__global__ void __launch_bounds__(kThreads, Column::kBlocksAnSm)
    columns(const __grid_constant__ ResampleProblem problem,
            const __grid_constant__ Sources<Capacity> sources) {
  constexpr int kImages = Column::kImages;
  constexpr int kOpen = Column::kOpenWindows;
  constexpr int kPitch = kImages | 1;
  Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  // The last images of a batch are made twice, if they do not fill a block.
  tile.image = smaller(tile.image, problem.images - kImages);
  const Source& source = sources.of(tile);
  const Column column(problem, source.frames, sources.image_in_source(tile));

  const ColumnsLayout layout(problem);
  char* memory = dynamic_shared<char>();
  const Taps across{reinterpret_cast<Span*>(memory + layout.windows),
                    reinterpret_cast<float*>(memory + layout.weights_across), layout.across_pitch};
  const Taps down{across.spans + problem.tiles.width,
                  reinterpret_cast<float*>(memory + layout.weights_down), problem.taps_down};
  const int from_last = kThreads - 1 - threadIdx.x;
  if (threadIdx.x < tile.width) across.fill(source.across, tile.left, threadIdx.x, Column::kUnit);
  if (from_last < tile.height) down.fill(source.down, tile.top, from_last, Column::kUnit);
  __syncthreads();

  const int first_x = across.spans[0].first;
  const int x = first_x + threadIdx.x;
  const bool has_column = x < across.spans[tile.width - 1].end();
  Pixel sums[kOpen][kImages] = {};
  int y = down.spans[0].first;
  for (int row = 0; row < tile.height; ++row) {
    int firsts[kOpen];
#pragma unroll
    for (int k = 0; k < kOpen; ++k)
      firsts[k] = row + k < tile.height ? down.spans[row + k].first : kLargestSide;
    const bool is_padding = source.down.is_padding(tile.top + row);
    const int end = has_column && !is_padding ? down.spans[row].end() : 0;
#pragma unroll Column::kRowsAtOnce
    for (; y < end; ++y) {
      float weights[kOpen];
#pragma unroll
      for (int k = 0; k < kOpen; ++k)
        weights[k] = y >= firsts[k] ? down.weights[(row + k) * down.pitch + y - firsts[k]] : 0;
      column.read(y, x, [&](int image, const Pixel& pixel) {
#pragma unroll
        for (int k = 0; k < kOpen; ++k) {
          // A float may be NaN, which a weight of 0 would not keep out.
          if (Column::kReadsBytes || y >= firsts[k])
            sums[k][image].template add<Column::kChannels>(pixel, weights[k]);
        }
      });
    }

    // Two lines take turns, so that one barrier a row is enough.
    Pixel* line = dynamic_shared<Pixel>() + row % 2 * kThreads * kPitch;
#pragma unroll
    for (int image = 0; image < kImages; ++image) {
      line[threadIdx.x * kPitch + image] = sums[0][image];
#pragma unroll
      for (int k = 0; k < kOpen; ++k) sums[k][image] = k + 1 < kOpen ? sums[k + 1][image] : Pixel{};
    }
    __syncthreads();

    for (int i = threadIdx.x; i < tile.width * kImages; i += kThreads) {
      const int output = i / kImages;
      const int image = i % kImages;
      const Span span = across.spans[output];
      const Pixel* pixels = line + (span.first - first_x) * kPitch + image;
      const float* weights = across.weights + output * across.pitch;
      Pixel sum{};
#pragma unroll 4
      for (int tap = 0; tap < span.count; ++tap)
        sum.add<Column::kChannels>(pixels[tap * kPitch], weights[tap]);
      write_or_pad(problem, source, tile.image + image, tile.top + row, tile.left + output,
                   Column::kReadsBytes ? rounded(sum) : sum);
    }
  }
}

Status launch_columns(const ResamplePlan& plan, Stream stream) {
  const auto run = [&](auto for_batch, auto for_list) {
    return launch_resampling("image::columns", for_batch, for_list, kThreads, plan, stream);
  };
  if (plan.samples_words) {
    const int images = plan.problem.tiles.images;
    const Lens& lens = plan.problem.lens;
    const auto for_most = lens.is_simple && !lens.is_fisheye
                              ? columns<LensColumn<kLensImages, true>, 1>
                              : columns<LensColumn<kLensImages>, 1>;
    return run(images == kLensImages ? for_most
               : images == 4         ? columns<LensColumn<4>, 1>
                                     : columns<LensColumn<1>, 1>,
               columns<LensColumn<1>, kMostSources>);
  }
  return dispatch_any_reader(plan, [&](auto reader) {
    using Column = PixelColumn<typename decltype(reader)::Type>;
    return run(columns<Column, 1>, columns<Column, kMostSources>);
  });
}

}  // namespace warpsmith::image
