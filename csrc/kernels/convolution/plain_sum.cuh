// One result straight from global memory, with no product for the padding.
//
// The tiled kernels multiply the padding as zeros, which is the same unless a weight is infinite.
// They come here in that case.
#pragma once

#include "device/numeric.cuh"
#include "kernels/convolution/launchers.h"

namespace warpsmith::convolution {

template <class T>
WS_DEVICE float plain_sum(const Problem& problem, Place place) {
  const auto [image, channel, y, x] = place;
  const int size = problem.filter_size();
  const T* weight = static_cast<const T*>(problem.weight) + channel * size;
  const int first = problem.first_input(channel);
  const int shift = int{problem.spreads};
  float sum = problem.bias == nullptr ? 0 : to_float(static_cast<const T*>(problem.bias)[channel]);
  int tap = 0;
  // Unrolled, these loops would cost the tiled kernels registers, and a block an SM.
#pragma unroll 1
  for (int input = first; input < first + problem.group_inputs; ++input) {
#pragma unroll 1
    for (int i = 0; i < problem.down.taps; ++i) {
#pragma unroll 1
      for (int j = 0; j < problem.across.taps; ++j, ++tap) {
        const int row = problem.down.source(y, i);
        const int column = problem.across.source(x, j);
        if (((row | column) & shift) != 0 || !problem.input.holds(row >> shift, column >> shift))
          continue;
        sum += to_float(*problem.input.at<T>(image, input, row >> shift, column >> shift)) *
               to_float(weight[problem.turns_filter ? size - 1 - tap : tap]);
      }
    }
  }
  return sum;
}

}  // namespace warpsmith::convolution
