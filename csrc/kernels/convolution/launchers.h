// What selection and the kernels must agree on.
#pragma once

#include "kernels/convolution/convolution.h"

namespace warpsmith::convolution {

inline constexpr int kThreads = 256;

// kShared and kConstant: a block's results, one a thread.
inline constexpr int kHaloTileRows = 8;
inline constexpr int kHaloTileColumns = 32;
inline constexpr int kConstantBytes = 48 << 10;

// kDepthwise: a block's tile has a channel for each lane, and covers about 16 x 16 inputs.
inline constexpr int kTileChannels = kWarpSize;
WS_HOST_DEVICE constexpr int tile_side(int stride) {
  return 16 / stride;
}
WS_HOST_DEVICE constexpr int halo_side(int taps, int stride) {
  return (tile_side(stride) - 1) * stride + taps;
}
// A vector of padding keeps eight neighbouring pixels' vectors in different banks.
WS_HOST_DEVICE constexpr int pixel_bytes(int element_bytes) {
  return kTileChannels * element_bytes + kVectorBytes;
}
// As many as the registers allow: a thread has one for each tap, and 32 for results.
WS_HOST_DEVICE constexpr int blocks_an_sm(int taps) {
  return taps > 3 ? 2 : 3;
}

Status launch_naive(const Plan& plan, Stream stream);
Status launch_shared(const Plan& plan, Stream stream);
Status launch_constant(const Plan& plan, Stream stream);
Status launch_depthwise(const Plan& plan, Stream stream);
Status launch_depthwise_weights(const Plan& plan, float* partials, Stream stream);

}  // namespace warpsmith::convolution
