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
        across_{at<Fragment>(layout_.weights_across), at<BandExtent>(layout_.bands),
                problem.steps_across},
        down_{at<Fragment>(layout_.weights_down),
              across_.extents + problem.tiles.width / kBandOutputs, problem.steps_down} {
    columns_ = {columns_.first & ~3, columns_.count + columns_.first % 4};
  }

  WS_DEVICE void run() const {
    const bool has_words = source_.frames.has_words;
    if constexpr (std::is_same_v<Reader, Nv12Reader>) {
      if (has_words) return run_with<3, true>();
    } else if constexpr (std::is_same_v<Reader, PlainReader<uint8_t>>) {
      if (copies_ && source_.frames.channels == 1) return run_with<1, false>();
      if (copies_ && source_.frames.channels == 3)
        return has_words ? run_with<3, true>() : run_with<3, false>();
    }
    run_with<4, false>();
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
    return (chunk % 2 * kStageRows + row) * layout_.stage_pitch;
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

  template <int PixelBytes, bool OnWords>
  WS_DEVICE void run_with() const {
    const int chunks = (rows_.count + kStageRows - 1) / kStageRows;
    // The first turn only copies, and the weights are made while that is under way.
    for (int chunk = -1; chunk < chunks; ++chunk) {
      if (chunk >= 0) {
        ptx::wait_for_copies();
        __syncthreads();
      }
      stage<PixelBytes>(chunk + 1);
      if (chunk < 0) {
        fill_bands();
      } else {
        filter_across<PixelBytes, OnWords>(chunk);
      }
    }
    __syncthreads();
    filter_down<PixelBytes>();
    __syncthreads();
    write_results();
  }

  // Eight threads share a row.
  template <int PixelBytes>
  WS_DEVICE void stage(int chunk) const {
    const int own_row = threadIdx.x / kThreadsARow;
    const int part = threadIdx.x % kThreadsARow;
    const int row = chunk * kStageRows + own_row;
    if (row >= rows_.count) return;
    auto* staged = at<uint32_t>(staged_row(chunk, own_row));
    if (copies_) return copy_row(reinterpret_cast<uint4*>(staged), row, part);
    const Reader reader(problem_, source_.frames, image_);
    const int y = rows_.first + row;
    if constexpr (PixelBytes == 3 && std::is_same_v<Reader, Nv12Reader>) {
      // These loads are waited for at once, so L2 is asked for the next chunk's.
      if (row + kStageRows < rows_.count && 64 * part < columns_.count)
        reader.prefetch(y + kStageRows, columns_.first + 64 * part);
#pragma unroll 1
      for (int first = 4 * part; first < columns_.count; first += 5 * 4 * kThreadsARow) {
        uint4 fours[5];
        const auto x = [&](int i) {
          return smaller(first + 4 * kThreadsARow * i, (columns_.count - 1) & ~3);
        };
#pragma unroll
        for (int i = 0; i < 5; ++i) fours[i] = reader.four(y, columns_.first + x(i));
#pragma unroll
        for (int i = 0; i < 5; ++i) {
          if (first + 4 * kThreadsARow * i < columns_.count)
            store_without_alpha(staged + x(i) / 4 * 3, fours[i]);
        }
      }
    } else if constexpr (PixelBytes == 4) {
#pragma unroll 4
      for (int i = part; i < columns_.count; i += kThreadsARow)
        staged[i] = packed(reader(y, columns_.first + i));
    }
  }

  WS_DEVICE void copy_row(uint4* staged, int row, int part) const {
    const Frames& frames = source_.frames;
    const uint8_t* first = packed_row(row) - skew(row);
    const int bytes = skew(row) + columns_.count * frames.channels;
    // The last vector takes in bytes that get no weight, unless they might be past the image.
    const bool has_room =
        (frames.height - 1 - rows_.first - row) * frames.strides[1] >= kVectorBytes;
    const int vectors = (bytes + (has_room ? kVectorBytes - 1 : 0)) / kVectorBytes;
#pragma unroll 1
    for (int i = part; i < vectors; i += kWarpSize * 2) {
#pragma unroll
      for (int step = 0; step < kWarpSize * 2; step += kThreadsARow) {
        if (i + step < vectors)
          ptx::copy_async(staged + i + step, reinterpret_cast<const uint4*>(first) + i + step);
      }
    }
#pragma unroll 1
    for (int i = vectors * kVectorBytes + part; i < bytes; i += kThreadsARow)
      reinterpret_cast<uint8_t*>(staged)[i] = first[i];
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

  // A fourth channel may be unwanted, and so may two more of a grey image that was staged as RGBA.
  template <int PixelBytes>
  WS_DEVICE int lines_a_column() const {
    return PixelBytes == 4 ? problem_.target.channels : PixelBytes;
  }

  template <int PixelBytes, bool OnWords>
  WS_DEVICE void filter_across(int chunk) const {
    constexpr int kHalves = kStageRows / 8;
#pragma unroll 1
    for (int band = warp(); band * kBandOutputs < tile_.width; band += kOwnWarps) {
      const BandExtent extent = across_.extents[band];
      int firsts[kHalves];
      BandSums sums[kHalves][PixelBytes];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int row = 8 * half + group();
        firsts[half] =
            staged_row(chunk, row) + skew(row) + (extent.origin + 4 * member()) * PixelBytes;
      }
      int step = 0;
#pragma unroll 1
      do {
        const Fragment weights = across_.fragment(band, step);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const auto* staged = at<uint32_t>((firsts[half] & ~3) + step * kStepTaps * PixelBytes);
          uint32_t words[PixelBytes];
#pragma unroll
          for (int i = 0; i < PixelBytes; ++i)
            words[i] =
                OnWords ? staged[i] : __funnelshift_r(staged[i], staged[i + 1], 8 * firsts[half]);
          split_channels(words);
#pragma unroll
          for (int c = 0; c < PixelBytes; ++c) sums[half][c].add(weights, words[c]);
        }
      } while (++step < extent.steps);
#pragma unroll
      for (int c = 0; c < PixelBytes; ++c) {
        if (c >= lines_a_column<PixelBytes>()) break;
        const int first = line(c, band * kBandOutputs + group()) + chunk * kStageRows;
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const BandSums& own = sums[half][c];
          at<uint16_t>(first + 8 * half)[member()] =
              ptx::pack_saturated(own.level(0), own.level(1));
        }
      }
    }
  }

  // The results take the stages' place, a word to a pixel.
  template <int PixelBytes>
  WS_DEVICE void filter_down() const {
#pragma unroll 1
    for (int left = warp() * kBandOutputs; left < tile_.width; left += kOwnWarps * kBandOutputs) {
#pragma unroll 1
      for (int band = 0; band * kBandOutputs < tile_.height; ++band) {
        const BandExtent extent = down_.extents[band];
        BandSums sums[PixelBytes];
        int step = 0;
#pragma unroll 1
        do {
          const Fragment weights = down_.fragment(band, step);
#pragma unroll
          for (int c = 0; c < PixelBytes; ++c) {
            const int first = line(smaller(c, lines_a_column<PixelBytes>() - 1), left + group());
            sums[c].add(weights, at<uint32_t>(first + extent.origin + step * kStepTaps)[member()]);
          }
        } while (++step < extent.steps);
        const auto pixel = [&](int i) {
          const auto level = [&](int c) { return sums[c % PixelBytes].level(i); };
          return ptx::pack_saturated(level(0), level(1), ptx::pack_saturated(level(2), level(3)));
        };
        const int row = band * kBandOutputs + group();
        at<uint2>(4 * (row * layout_.result_pitch + left))[member()] = {pixel(0), pixel(1)};
      }
    }
  }

  WS_DEVICE void write_results() const {
    const Target& target = problem_.target;
    if (problem_.writes_words) {
      const int fours = problem_.tiles.width / 4;  // a power of two
      const int column = 4 * (threadIdx.x & (fours - 1));
      if (column >= tile_.width) return;
      uint8_t* corner = static_cast<uint8_t*>(target.data) + tile_.image * target.strides[0] +
                        tile_.top * target.strides[1] + 3 * (tile_.left + column);
      for (int row = threadIdx.x / fours; row < tile_.height; row += kBandedThreads / fours) {
        store_without_alpha(reinterpret_cast<uint32_t*>(corner + row * target.strides[1]),
                            *at<uint4>(4 * (row * layout_.result_pitch + column)));
      }
      return;
    }
#pragma unroll 1
    for (int column = threadIdx.x % kWarpSize; column < tile_.width; column += kWarpSize) {
#pragma unroll 1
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
  bool copies_;  // the rows as they are; any other source is converted on its way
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
