// Step 4, through a lens: undistorting and shrinking are both linear, so together they are one
// filter, with other weights at each output. A block works those out once for its tile. Each image
// of the batch then costs only its loads and a few products on the tensor cores.
//
// A product has 8 outputs' weights on the left, and 32 pixels of a row of 8 images on the right.
// Weights have 16 bits and the tensor cores take 8, so the high bytes are 8 further rows.
#include "device/ptx/async_copy.cuh"
#include "kernels/image/band.cuh"
#include "kernels/image/composed_weights.cuh"
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {
namespace {

// What a lane gives to the products of one source row: 8 pixels a step, of image lane / 4.
template <int Steps>
struct Row {
  uint32_t early[Steps][3];
  uint32_t late[Steps][3];
};

// A warp's source rows on their way through shared memory. Four lanes serve each image.
template <int Steps>
class Stages {
 public:
  WS_DEVICE Stages(const ResampleProblem& problem, const Frames& frames, const Extent& extent,
                   int64_t first_image)
      : row_bytes_(frames.strides[1]), unrequested_(extent.down.count) {
    const int first = 3 * extent.across.first & -kSectorBytes;
    const int image = threadIdx.x % kWarpSize / 4;
    const int quarter = threadIdx.x % 4;
    vectors_ = (3 * extent.across.end() - first + kVectorBytes - 1) / kVectorBytes - quarter;
    from_ = static_cast<const char*>(frames.data) + (first_image + image) * frames.strides[0] +
            extent.down.first * row_bytes_ + first + quarter * kVectorBytes;
    char* own = dynamic_shared<char>() + ComposedLayout(problem).stages + threadIdx.x / 4 * kPitch;
    to_ = own + quarter * kVectorBytes;
    pixels_ = own + (3 * extent.across.first - first) + quarter * 3 * kChunkPixels;
#pragma unroll
    for (int i = 0; i < kComposedStages; ++i) request();
  }

  WS_DEVICE Row<Steps> take() {
    ptx::wait_for_copy_groups<kComposedStages - 1>();
    __syncwarp();
    Row<Steps> row;
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const auto* words = reinterpret_cast<const uint2*>(pixels_ + stage_ + step * 3 * kStepPixels);
      const uint2 three[3] = {words[0], words[1], words[2]};
      memcpy(row.early[step], three, 12);
      memcpy(row.late[step], &three[1].y, 12);
      split_channels(row.early[step]);
      split_channels(row.late[step]);
    }
    __syncwarp();
    request();
    return row;
  }

 private:
  static constexpr int kSectorBytes = 32;
  static constexpr int kPitch = ComposedLayout::stage_pitch(Steps);
  static constexpr int kStageBytes = kComposedThreads / 4 * kPitch;

  WS_DEVICE void request() {
    if (unrequested_-- > 0) {
#pragma unroll
      for (int i = 0; i * kVectorBytes < 3 * Steps * kStepPixels + kSectorBytes; i += 4) {
        if (i < vectors_)
          ptx::copy_async(reinterpret_cast<uint4*>(to_ + stage_) + i,
                          reinterpret_cast<const uint4*>(from_) + i);
      }
    }
    ptx::commit_copies();
    from_ += row_bytes_;
    stage_ = stage_ == (kComposedStages - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  int64_t row_bytes_;
  int unrequested_;
  int vectors_;  // of a row, from this lane's first on
  int stage_ = 0;
  const char* from_;
  char* to_;
  const char* pixels_;
};

// A lane's part of the tile: column lane / 4, of images 2 (lane % 4) and the next.
template <int Steps>
class Sums {
 public:
  WS_DEVICE explicit Sums(const ComposedWeights& weights) : weights_(weights) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int r = 0; r < kComposedRows; ++r) {
      const Box box = weights.box(r * kBandOutputs + lane / 4);
      rows_[r] = {box.top(), box.rows};
      const uint32_t skipped = box.left() - weights.extent().across.first;
      const uint32_t step = (skipped / kChunkPixels + 3 - lane % 4) / 4;
      steps_ |= step < Steps ? 1 << (r * Steps + step) : 0;
    }
  }

  WS_DEVICE void add(int y, const Row<Steps>& row) {
#pragma unroll
    for (int r = 0; r < kComposedRows; ++r) {
      const bool is_in_box = static_cast<uint32_t>(y - rows_[r].first) < rows_[r].count;
      if (!__any_sync(0xffffffffU, is_in_box)) continue;
      const uint32_t steps = is_in_box ? steps_ : 0;
      const uint4 chunk = weights_.line(y)[r * kWarpSize + threadIdx.x % kWarpSize];
      const uint32_t bytes[4] = {
          __byte_perm(chunk.x, chunk.y, 0x6420), __byte_perm(chunk.x, chunk.y, 0x7531),
          __byte_perm(chunk.z, chunk.w, 0x6420), __byte_perm(chunk.z, chunk.w, 0x7531)};
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        uint32_t own[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = (steps >> (r * Steps + step) & 1) != 0 ? bytes[i] : 0;
#pragma unroll
        for (int c = 0; c < 3; ++c)
          ptx::mma_unsigned(sums_[r][c], own, row.early[step][c], row.late[step][c]);
      }
    }
  }

  // Calls visit(a row, 0 or 1 for the image, the pixel). The levels queue up in registers, since
  // an unrolled loop would keep eight addresses there from one group of images to the next.
  template <class Visit>
  WS_DEVICE void for_each(Visit visit) const {
    uint32_t queue[2 * kComposedRows];
#pragma unroll
    for (int i = 0; i < 2 * kComposedRows; ++i) {
      const auto level = [&](int c) {
        const int sum = sums_[i / 2][c][i % 2] + 256 * sums_[i / 2][c][2 + i % 2];
        return static_cast<float>(sum) * (1 / ComposedWeights::kWhole);
      };
      queue[i] = packed({{level(0), level(1), level(2)}});
    }
#pragma unroll 1
    for (int i = 0; i < 2 * kComposedRows; ++i) {
      visit(i / 2, i % 2, unpacked(queue[0]));
#pragma unroll
      for (int j = 1; j < 2 * kComposedRows; ++j) queue[j - 1] = queue[j];
    }
  }

 private:
  const ComposedWeights& weights_;
  Span rows_[kComposedRows];
  uint32_t steps_ = 0;  // for each row, a bit for the step in which this lane's chunk is in the box
  int sums_[kComposedRows][3][4] = {};
};

// For a tile that the lens bends more than it does at the places that selection tried.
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

template <int Steps>
__global__ void __launch_bounds__(kComposedThreads, Steps < 4 ? 4 : 3)
    composed(const __grid_constant__ ResampleProblem problem,
             const __grid_constant__ Source source) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const ComposedWeights weights(problem, source);
  if (!weights.compute(tile)) return tap_by_tap(problem, source, tile);

  const Span down = weights.extent().down;
  const int lane = threadIdx.x % kWarpSize;
  for (int64_t first = threadIdx.x / kWarpSize * kComposedImages; first < problem.images;
       first += kComposedThreads / kWarpSize * kComposedImages) {
    // The last images of a batch are made twice, if they do not fill a product.
    const int64_t image = smaller(first, problem.images - kComposedImages);
    Stages<Steps> stages(problem, source.frames, weights.extent(), image);
    Sums<Steps> sums(weights);
#pragma unroll 1
    for (int y = down.first; y < down.end(); ++y) sums.add(y, stages.take());
    sums.for_each([&](int row, int next, const Pixel& pixel) {
      if (row < tile.height && lane / 4 < tile.width)
        write_or_pad(problem, source, image + lane % 4 * 2 + next, tile.top + row,
                     tile.left + lane / 4, pixel);
    });
  }
}

Status launch_composed(const ResamplePlan& plan, Stream stream) {
  const std::array by_steps{composed<1>, composed<2>, composed<3>, composed<kMostComposedSteps>};
  return launch_kernel("image::composed", by_steps[plan.problem.steps_across - 1],
                       {plan.problem.tiles.count, kComposedThreads, plan.shared_bytes}, stream,
                       plan.problem, plan.sources[0]);
}

}  // namespace warpsmith::image
