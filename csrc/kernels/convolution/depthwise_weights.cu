// A depthwise filter's gradient: the products of depthwise.cu, summed by tap and not by result.
//
// A block takes a share of the tiles of its 32 channels, and a second kernel adds the blocks' sums.
// Both orders are fixed, so the bits repeat.
#include "device/grid.cuh"
#include "kernels/convolution/channel_tile.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::convolution {

// This thread's part of one tap's sum again, without the products of zeros that stand for the
// padding or fill a tile. An infinity makes those NaN.
template <class T, class P>
WS_DEVICE float plain_tap_sum(const Problem& problem, unsigned slabs, int tap) {
  const P patch;
  float sum = 0;
  for (int64_t tile = blockIdx.x / slabs; tile < problem.places.count; tile += gridDim.x / slabs) {
    const Place corner = P::corner_of(problem, tile, blockIdx.x % slabs);
    const int channel = corner.channel + threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int i = 0; i < P::kRows * P::kColumns && !isnan(sum); ++i) {
      const int y = corner.y + patch.top + i / P::kColumns;
      const int x = corner.x + patch.left + i % P::kColumns;
      const int row = problem.down.source(y, tap / problem.across.taps);
      const int column = problem.across.source(x, tap % problem.across.taps);
      if (problem.output.holds(y, x) && problem.input.holds(row, column)) {
        sum += to_float(*problem.input.at<T>(corner.image, channel, row, column)) *
               to_float(*problem.output.at<T>(corner.image, channel, y, x));
      }
    }
  }
  return sum;
}

template <class T, class P>
__global__ void __launch_bounds__(kThreads, P::kBlocksAnSm)
    depthwise_weights(const __grid_constant__ Problem problem, unsigned slabs, float* partials) {
  using Inputs = ChannelTile<T, P::kHalo>;
  const Inputs inputs(dynamic_shared<char>());
  const ChannelTile<T, P::kSide> gradients(dynamic_shared<char>() + Inputs::kBytes);
  const P patch;
  float sums[P::kFilterSize] = {};
  for (int64_t tile = blockIdx.x / slabs; tile < problem.places.count; tile += gridDim.x / slabs) {
    const Place corner = P::corner_of(problem, tile, blockIdx.x % slabs);
    // Unrolled further, the copies would push a large filter's sums out of the registers.
    constexpr int kUnroll = P::kFilterSize > 25 ? 2 : 4;
    inputs.template load<kUnroll>(problem.input, P::input_corner(problem, corner));
    gradients.template load<kUnroll>(problem.output, corner);
    ptx::wait_for_copies();
    __syncthreads();
    if (patch.exists(problem, corner)) {
      float own[P::kRows][P::kColumns];
#pragma unroll
      for (int i = 0; i < P::kRows * P::kColumns; ++i)
        own[i / P::kColumns][i % P::kColumns] =
            to_float(gradients(patch.top + i / P::kColumns, patch.left + i % P::kColumns));
      patch.for_each_product(
          inputs, [&](float input, int y, int x, int tap) { sums[tap] += input * own[y][x]; });
    }
    __syncthreads();
  }

  constexpr int kCount = kTileChannels * P::kFilterSize;
  float* of_warps = dynamic_shared<float>();
  float* own = of_warps + threadIdx.x * P::kFilterSize;
  bool has_nan = false;
#pragma unroll
  for (int tap = 0; tap < P::kFilterSize; ++tap) {
    own[tap] = sums[tap];
    has_nan |= isnan(sums[tap]);
  }
  // A channel that does not exist has only zeros.
#pragma unroll 1
  for (int tap = 0; has_nan && tap < P::kFilterSize; ++tap) {
    if (isnan(own[tap])) own[tap] = plain_tap_sum<T, P>(problem, slabs, tap);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kCount; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarpSize; ++warp) sum += of_warps[warp * kCount + i];
    partials[int64_t{blockIdx.x} * kCount + i] = sum;
  }
}

// Each share of the tiles has left `pitch` sums, in the weight's order.
template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_shares(const float* partials, int shares, int64_t pitch, T* weight, int count) {
  const int64_t i = thread_in_grid();
  if (i >= count) return;
  float sum = 0;
#pragma unroll 16
  for (int share = 0; share < shares; ++share) sum += partials[share * pitch + i];
  weight[i] = from_float<T>(sum);
}

Status launch_depthwise_weights(const Plan& plan, float* partials, Stream stream) {
  const Problem& problem = plan.problem;
  const auto slabs = static_cast<unsigned>(ceil_div(problem.output.channels, kTileChannels));
  const int count = problem.output.channels * problem.filter_size();
  return dispatch_depthwise(plan, [&](auto element, auto patch) {
    using T = typename decltype(element)::Type;
    WS_RETURN_IF_FAILED(launch_kernel(
        "convolution::depthwise_weights", depthwise_weights<T, typename decltype(patch)::Type>,
        {plan.blocks, kThreads, plan.shared_bytes}, stream, problem, slabs, partials));
    return launch_kernel("convolution::merge_shares", merge_shares<T>,
                         {ceil_div(count, kThreads), kThreads}, stream,
                         static_cast<const float*>(partials), static_cast<int>(plan.blocks / slabs),
                         int64_t{slabs} * kTileChannels * problem.filter_size(),
                         static_cast<T*>(problem.weight), count);
  });
}

}  // namespace warpsmith::convolution
