// Step 3, for bytes: both passes on the tensor cores, which take bytes as they are.
//
// A block copies its source rows to shared memory 16 at a time, while its warps filter the last 16
// across. The results are stored as bytes, as Pillow's are, and transposed, so that the pass
// downwards is the same product again. Most of a band is zeros, but products are so cheap there
// that memory is the limit.
#include "device/ptx/async_copy.cuh"
#include "kernels/image/band.cuh"
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {

template <class Reader>
class BandedBlock {
 public:
  WS_DEVICE BandedBlock(const ResampleProblem& problem, const Source& source, const Tile& tile,
                        int64_t image)
      : problem_(problem),
        source_(source),
        tile_(tile),
        image_(image),
        layout_(problem),
        rows_(source.down.span(tile.top, tile.height)),
        columns_(source.across.span(tile.left, tile.width)),
        copies_(std::is_same_v<Reader, PlainReader<uint8_t>> && source.frames.is_packed),
        across_{at<uint2>(layout_.weights_across), at<BandExtent>(layout_.bands),
                problem.steps_across, Bands::shift_for(source.across)},
        down_{at<uint2>(layout_.weights_down), across_.extents + problem.tiles.width / kBandOutputs,
              problem.steps_down, Bands::shift_for(source.down)} {
    columns_ = {columns_.first & ~3, columns_.count + columns_.first % 4};
  }

  WS_DEVICE void run() const {
    const int pixel_bytes = copies_ ? source_.frames.channels : 4;
    const int channels = smaller(pixel_bytes, problem_.target.channels);
    const int chunks = (rows_.count + kStageRows - 1) / kStageRows;
    // The first turns only copy, and the weights are made while that is under way.
    for (int chunk = 1 - kStages; chunk < chunks; ++chunk) {
      if (chunk >= 0) {
        ptx::wait_for_copy_groups<kStages - 2>();
        __syncthreads();
      }
      stage(chunk + kStages - 1);
      ptx::commit_copies();
      if (chunk == -1) fill_bands();
      if (chunk < 0) continue;
      if (pixel_bytes == 4) {
        filter_across<4>(chunk, channels);
      } else if (pixel_bytes == 3) {
        filter_across<3>(chunk, channels);
      } else {
        filter_across<1>(chunk, channels);
      }
    }
    __syncthreads();
    filter_down(channels);
    __syncthreads();
    write_results();
  }

 private:
  static constexpr int kOwnWarps = kBandedThreads / kWarpSize;
  static constexpr int kThreadsARow = kBandedThreads / kStageRows;

  template <class T>
  static WS_DEVICE T* at(int byte) {
    return reinterpret_cast<T*>(dynamic_shared<char>() + byte);
  }
  static WS_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static WS_DEVICE int group() { return threadIdx.x % kWarpSize / 4; }
  static WS_DEVICE int member() { return threadIdx.x % 4; }

  WS_DEVICE int staged_row(int chunk, int row) const {
    return (chunk % kStages * kStageRows + row) * layout_.stage_pitch;
  }
  WS_DEVICE int line(int channel, int column) const {
    return layout_.lines + (channel * problem_.tiles.width + column) * layout_.line_pitch;
  }
  WS_DEVICE const uint8_t* packed_row(int row) const {
    const Frames& frames = source_.frames;
    return static_cast<const uint8_t*>(frames.data) + image_ * frames.strides[0] +
           (rows_.first + row) * frames.strides[1] + columns_.first * frames.channels;
  }
  // Copies move aligned vectors, so a staged row begins this many bytes late. It is the same for
  // every chunk.
  WS_DEVICE int skew(int row) const {
    return copies_ ? reinterpret_cast<uintptr_t>(packed_row(row)) % kVectorBytes : 0;
  }

  WS_DEVICE void stage(int chunk) const {
    const int own_row = threadIdx.x / kThreadsARow;
    const int row = chunk * kStageRows + own_row;
    if (row >= rows_.count) return;
    auto* staged = at<uint4>(staged_row(chunk, own_row));
    if (copies_) {
      const uint8_t* first = packed_row(row) - skew(own_row);
      const int bytes = skew(own_row) + columns_.count * source_.frames.channels;
      for (int i = threadIdx.x % kThreadsARow; i * kVectorBytes < bytes; i += kThreadsARow) {
        ptx::copy_async_zero_filled(staged + i, first + i * kVectorBytes,
                                    smaller(bytes - i * kVectorBytes, kVectorBytes));
      }
      return;
    }
    const Reader reader(problem_, source_.frames, image_);
    const int y = rows_.first + row;
    if constexpr (std::is_same_v<Reader, Nv12Reader>) {
      if (source_.frames.has_words) {
#pragma unroll 4
        for (int i = threadIdx.x % kThreadsARow; 4 * i < columns_.count; i += kThreadsARow)
          staged[i] = reader.four(y, columns_.first + 4 * i);
        return;
      }
    }
#pragma unroll 4
    for (int i = threadIdx.x % kThreadsARow; i < columns_.count; i += kThreadsARow)
      reinterpret_cast<uint32_t*>(staged)[i] = packed(reader(y, columns_.first + i));
  }

  WS_DEVICE void fill_bands() const {
    const int vectors = (layout_.bands - layout_.weights_across) / kVectorBytes;
    for (int i = threadIdx.x; i < vectors; i += kBandedThreads)
      at<uint4>(layout_.weights_across)[i] = {};
    __syncthreads();
    for (int i = threadIdx.x; i < tile_.width; i += kBandedThreads)
      across_.fill(source_.across, tile_.left, tile_.width, columns_.first, i);
    // From the last thread back, so that other warps take these.
    for (int i = kBandedThreads - 1 - threadIdx.x; i < tile_.height; i += kBandedThreads)
      down_.fill(source_.down, tile_.top, tile_.height, rows_.first, i);
  }

  template <int PixelBytes>
  WS_DEVICE void filter_across(int chunk, int channels) const {
    constexpr int kHalves = kStageRows / 8;
    for (int band = warp(); band * kBandOutputs < tile_.width; band += kOwnWarps) {
      const BandExtent extent = across_.extents[band];
      int firsts[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int row = 8 * half + group();
        firsts[half] =
            staged_row(chunk, row) + skew(row) + (extent.origin + 4 * member()) * PixelBytes;
      }
      BandSums sums[kHalves][PixelBytes];
#pragma unroll 2
      for (int step = 0; step < extent.steps; ++step) {
        const uint2 weights = across_.fragment(band, step);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const auto* staged = at<uint32_t>((firsts[half] & ~3) + step * kStepTaps * PixelBytes);
          uint32_t words[PixelBytes];
#pragma unroll
          for (int i = 0; i < PixelBytes; ++i)
            words[i] = __funnelshift_r(staged[i], staged[i + 1], 8 * firsts[half]);
          split_channels(words);
#pragma unroll
          for (int c = 0; c < PixelBytes; ++c) sums[half][c].add(weights, words[c]);
        }
      }
#pragma unroll
      for (int c = 0; c < PixelBytes; ++c) {
        if (c >= channels) break;
        const int first = line(c, band * kBandOutputs + group()) + chunk * kStageRows;
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const BandSums& own = sums[half][c];
          at<uint16_t>(first + 8 * half)[member()] =
              own.level(0, across_.shift) + 256 * own.level(1, across_.shift);
        }
      }
    }
  }

  // The results take the stages' place, a word to a pixel.
  WS_DEVICE void filter_down(int channels) const {
    for (int left = warp() * kBandOutputs; left < tile_.width; left += kOwnWarps * kBandOutputs) {
      for (int band = 0; band * kBandOutputs < tile_.height; ++band) {
        const BandExtent extent = down_.extents[band];
        BandSums sums[kMostChannels];
#pragma unroll 1
        for (int step = 0; step < extent.steps; ++step) {
          const uint2 weights = down_.fragment(band, step);
#pragma unroll
          for (int c = 0; c < kMostChannels; ++c) {
            if (c >= problem_.target.channels) break;
            // Grey has one line for every channel.
            const int first = line(smaller(c, channels - 1), left + group()) + extent.origin;
            sums[c].add(weights, at<uint32_t>(first + step * kStepTaps)[member()]);
          }
        }
        const auto pixel = [&](int i) {
          return word_of(sums[0].level(i, down_.shift), sums[1].level(i, down_.shift),
                         sums[2].level(i, down_.shift), sums[3].level(i, down_.shift));
        };
        const int row = band * kBandOutputs + group();
        at<uint2>(4 * (row * layout_.result_pitch + left))[member()] = {pixel(0), pixel(1)};
      }
    }
  }

  WS_DEVICE void write_results() const {
    for (int column = threadIdx.x % kWarpSize; column < tile_.width; column += kWarpSize) {
#pragma unroll 2
      for (int row = warp(); row < tile_.height; row += kOwnWarps) {
        write_or_pad(problem_, source_, tile_.image, tile_.top + row, tile_.left + column,
                     unpacked(at<uint32_t>(0)[row * layout_.result_pitch + column]));
      }
    }
  }

  const ResampleProblem& problem_;
  const Source& source_;
  Tile tile_;
  int64_t image_;
  BandedLayout layout_;
  Span rows_;
  Span columns_;
  bool copies_;  // the rows as they are; any other source is staged as RGBA
  Bands across_;
  Bands down_;
};

template <class Reader, int Capacity>
__global__ void __launch_bounds__(kBandedThreads, 4)
    banded(const __grid_constant__ ResampleProblem problem,
           const __grid_constant__ Sources<Capacity> sources) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  BandedBlock<Reader>(problem, sources.of(tile), tile, sources.image_in_source(tile)).run();
}

Status launch_banded(const ResamplePlan& plan, Stream stream) {
  return dispatch_reader(plan, [&](auto reader) {
    using Reader = typename decltype(reader)::Type;
    if constexpr (Reader::kReadsBytes) {
      return launch_resampling("image::banded", banded<Reader, 1>, banded<Reader, kMostSources>,
                               kBandedThreads, plan, stream);
    } else {
      return Status::failure("image::banded: the plan's images are not bytes");
    }
  });
}

}  // namespace warpsmith::image
