// Step 1: a thread makes one result, and reads every input and weight for it from global memory.
//
// The caches serve most of those reads, so the instructions around each product bound it. The two
// gradients of any convolution are here too, in the same plain form.
#include "device/block.cuh"
#include "device/grid.cuh"
#include "device/reducers.cuh"
#include "kernels/convolution/plain_sum.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::convolution {

template <class T>
__global__ void __launch_bounds__(kThreads) naive(const __grid_constant__ Problem problem) {
  if (thread_in_grid() >= problem.places.count) return;
  const Place place = problem.places[thread_in_grid()];
  *problem.output.at<T>(place.image, place.channel, place.y, place.x) =
      from_float<T>(plain_sum<T>(problem, place));
}

// The result that reads this input with this tap, or a negative number.
WS_DEVICE int reader_of(const Window& window, int input, int tap) {
  const int offset = input - window.source(0, tap);
  return offset % window.stride == 0 ? offset / window.stride : -1;
}

// A thread gathers what every result that read its input gives back.
template <class T>
__global__ void __launch_bounds__(kThreads) naive_inputs(const __grid_constant__ Problem problem) {
  if (thread_in_grid() >= problem.places.count) return;
  const auto [image, channel, y, x] = problem.places[thread_in_grid()];
  const int first = channel / problem.group_inputs * problem.group_outputs;
  const int in_filter = channel % problem.group_inputs * problem.down.taps * problem.across.taps;
  float sum = 0;
  for (int i = 0; i < problem.down.taps; ++i) {
    for (int j = 0; j < problem.across.taps; ++j) {
      const int row = reader_of(problem.down, y, i);
      const int column = reader_of(problem.across, x, j);
      if (!problem.output.holds(row, column)) continue;
      const T* weight =
          static_cast<const T*>(problem.weight) + in_filter + i * problem.across.taps + j;
      for (int output = first; output < first + problem.group_outputs; ++output) {
        sum += to_float(*problem.output.at<T>(image, output, row, column)) *
               to_float(weight[output * problem.filter_size()]);
      }
    }
  }
  *problem.input.at<T>(image, channel, y, x) = from_float<T>(sum);
}

// A block sums one weight's products over all images.
template <class T>
__global__ void __launch_bounds__(kThreads) naive_weights(const __grid_constant__ Problem problem) {
  const int channel = blockIdx.x / problem.filter_size();
  const int line = blockIdx.x % problem.filter_size() / problem.across.taps;
  const int input = problem.first_input(channel) + line / problem.down.taps;
  const int i = line % problem.down.taps;
  const int j = blockIdx.x % problem.across.taps;
  float sum = 0;
  for (int64_t index = threadIdx.x; index < problem.places.count; index += kThreads) {
    const Place place = problem.places[index];
    const int row = problem.down.source(place.y, i);
    const int column = problem.across.source(place.x, j);
    if (!problem.input.holds(row, column)) continue;
    sum += to_float(*problem.input.at<T>(place.image, input, row, column)) *
           to_float(*problem.output.at<T>(place.image, channel, place.y, place.x));
  }
  sum = block_reduce<Sum>(sum);
  if (threadIdx.x == 0) static_cast<T*>(problem.weight)[blockIdx.x] = from_float<T>(sum);
}

Status launch_naive(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto kernel = plan.pass == Pass::kOutput          ? naive<T>
                        : plan.pass == Pass::kInputGradient ? naive_inputs<T>
                                                            : naive_weights<T>;
    return launch_kernel("convolution::naive", kernel, {plan.blocks, kThreads}, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::convolution
