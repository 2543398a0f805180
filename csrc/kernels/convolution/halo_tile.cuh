// The body of steps 2 and 3. A block makes 8 x 32 results of one channel. For each input channel it
// copies what they read to shared memory: their own pixels, and a halo as wide as the filter.
#pragma once

#include "device/block.cuh"
#include "kernels/convolution/plain_sum.cuh"

namespace warpsmith::convolution {

template <class T>
WS_DEVICE void convolve_halo_tile(const Problem& problem, const T* weight) {
  const Window& down = problem.down;
  const Window& across = problem.across;
  float* tile = dynamic_shared<float>();
  const Place place = problem.places[blockIdx.x];
  const int top = place.y * kHaloTileRows;
  const int left = place.x * kHaloTileColumns;
  const int y = threadIdx.x / kHaloTileColumns;
  const int x = threadIdx.x % kHaloTileColumns;
  const int pitch = across.reach(kHaloTileColumns);
  const float* corner = tile + y * down.stride * pitch + x * across.stride;

  weight += place.channel * problem.filter_size();
  const int first = problem.first_input(place.channel);
  float sum =
      problem.bias == nullptr ? 0 : to_float(static_cast<const T*>(problem.bias)[place.channel]);
  for (int input = first; input < first + problem.group_inputs; ++input) {
    // The padding becomes zeros here, so the products need no checks.
    for (int i = y; i < down.reach(kHaloTileRows); i += kHaloTileRows) {
      for (int j = x; j < pitch; j += kHaloTileColumns) {
        const int row = down.source(top, 0) + i;
        const int column = across.source(left, 0) + j;
        tile[i * pitch + j] = problem.input.holds(row, column)
                                  ? to_float(*problem.input.at<T>(place.image, input, row, column))
                                  : 0;
      }
    }
    __syncthreads();
    for (int i = 0; i < down.taps; ++i) {
      const float* line = corner + i * down.dilation * pitch;
      for (int j = 0; j < across.taps; ++j) sum += line[j * across.dilation] * to_float(*weight++);
    }
    __syncthreads();
  }
  if (!problem.output.holds(top + y, left + x)) return;
  // The NaN may be an infinite weight times the padding.
  if (isnan(sum)) sum = plain_sum<T>(problem, {place.image, place.channel, top + y, left + x});
  *problem.output.at<T>(place.image, place.channel, top + y, left + x) = from_float<T>(sum);
}

}  // namespace warpsmith::convolution
