// Step 4, for a filter to each channel: results and weights in registers, and 16-byte copies.
//
// At 7 x 7 a thread reads 140 values for its 1,568 products, where step 3 reads two for each. The
// multiply-add units bound large filters, and memory small ones.
#include "kernels/convolution/channel_tile.cuh"
#include "kernels/convolution/plain_sum.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::convolution {

// Through shared memory, since a lane that read its own channel's would not coalesce. Returns
// whether the weights that this thread copied are finite.
template <class T, int Size>
WS_DEVICE bool stage_filters(const Problem& problem, int first_channel, float* filters) {
  const T* weight = static_cast<const T*>(problem.weight) + first_channel * Size;
  const int count = (problem.output.channels - first_channel) * Size;
  bool is_finite = true;
#pragma unroll
  for (int first = 0; first < kTileChannels * Size; first += kThreads) {
    const int i = first + threadIdx.x;
    if (i >= kTileChannels * Size) break;
    const float value = i < count ? to_float(weight[i]) : 0;
    filters[problem.turns_filter ? i + Size - 1 - 2 * (i % Size) : i] = value;
    is_finite &= isfinite(value);
  }
  return is_finite;
}

// For a filter that must not meet the padding's zeros.
template <class T, int Side>
WS_DEVICE void convolve_plainly(const Problem& problem, Place corner) {
  const int channel = corner.channel + threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int pixel = threadIdx.x / kWarpSize; pixel < Side * Side; pixel += kThreads / kWarpSize) {
    const Place place{corner.image, channel, corner.y + pixel / Side, corner.x + pixel % Side};
    if (channel < problem.output.channels && problem.output.holds(place.y, place.x)) {
      *problem.output.at<T>(place.image, channel, place.y, place.x) =
          from_float<T>(plain_sum<T>(problem, place));
    }
  }
}

// With few products for each input, it waits for memory. 3 x 3 took 7% longer with three blocks.
template <class T, class P>
__global__ void __launch_bounds__(kThreads, P::kFilterSize == 9 || P::kSide == tile_side(2)
                                                ? 4
                                                : P::kBlocksAnSm)
    depthwise(const __grid_constant__ Problem problem, unsigned slabs) {
  using Inputs = ChannelTile<T, P::kHalo>;
  const Inputs inputs(dynamic_shared<char>());
  auto* filters = reinterpret_cast<float*>(dynamic_shared<char>() + Inputs::kBytes);
  const Place corner = P::corner_of(problem, blockIdx.x / slabs, blockIdx.x % slabs);
  const int lane = threadIdx.x % kWarpSize;
  inputs.load(problem.input, P::input_corner(problem, corner), problem.spreads);
  const bool is_finite = stage_filters<T, P::kFilterSize>(problem, corner.channel, filters);
  const int channel = smaller(corner.channel + lane, problem.output.channels - 1);
  const float bias =
      problem.bias == nullptr ? 0 : to_float(static_cast<const T*>(problem.bias)[channel]);
  ptx::wait_for_copies();
  if (!__syncthreads_and(is_finite)) return convolve_plainly<T, P::kSide>(problem, corner);

  const P patch;
  float sums[P::kRows * P::kColumns];
#pragma unroll
  for (float& sum : sums) sum = bias;
  if (patch.exists(problem, corner)) {
    float filter[P::kFilterSize];
#pragma unroll
    for (int tap = 0; tap < P::kFilterSize; ++tap)
      filter[tap] = filters[lane * P::kFilterSize + tap];
    patch.for_each_product(inputs, [&](float input, int y, int x, int tap) {
      sums[y * P::kColumns + x] += input * filter[tap];
    });
  }

  // The results take the inputs' place.
  __syncthreads();
  const ChannelTile<T, P::kSide> results(dynamic_shared<char>());
#pragma unroll
  for (int i = 0; i < P::kRows * P::kColumns; ++i)
    results(patch.top + i / P::kColumns, patch.left + i % P::kColumns) = from_float<T>(sums[i]);
  __syncthreads();
  results.store(problem.output, corner);
}

Status launch_depthwise(const Plan& plan, Stream stream) {
  const auto slabs = static_cast<unsigned>(ceil_div(plan.problem.output.channels, kTileChannels));
  return dispatch_depthwise(plan, [&](auto element, auto patch) {
    return launch_kernel(
        "convolution::depthwise",
        depthwise<typename decltype(element)::Type, typename decltype(patch)::Type>,
        {plan.blocks, kThreads, plan.shared_bytes}, stream, plan.problem, slabs);
  });
}

}  // namespace warpsmith::convolution
