// The tiles that the kernels are built for. Each has 128 outputs of `tokens` rows of the input.
#pragma once

#include "kernels/matmul/wgmma_choice.h"
#include "kernels/quantized/quantized.h"

namespace warpsmith::quantized {

inline constexpr int kWgmmaTokens[] = {16, 32, 64, 128, 256};
inline constexpr int kMostFewTokens = 64;
inline constexpr int kWgmmaGradientTokens = 256;
inline constexpr int kWgmmaConsumerWarps = 8;
inline constexpr int kWgmmaThreads = (kWgmmaConsumerWarps + 4) * kWarpSize;

// With few tokens a stage has whole 128-byte lines of codes. With many, the input fills it.
WS_HOST_DEVICE constexpr int wgmma_depth(int tokens, int bits) {
  return tokens <= kMostFewTokens ? 1024 / bits : tokens <= 128 ? 128 : 64;
}

struct WgmmaOperands {
  Weights weights;
  int input_box_rows = 0;
  int copied_steps = 1;  // whose groups are copied at once, a power of two
  TensorMap input;
  TensorMap codes[projection::kMostWeights];
};
using WgmmaParams = matmul::WgmmaParams<WgmmaOperands>;

// One way to run a product on the Hopper kernel. Sharing the input in a cluster gains nothing.
struct WgmmaChoice {
  int tokens = 0;
  matmul::Tail tail = matmul::Tail::kWhole;
  int slices = 1;
};

// The plan's problem must be set.
WS_API WgmmaChoice fastest_choice(const Plan& plan, const DeviceFacts& facts);
WS_API void plan_wgmma(Plan& plan, const WgmmaChoice& choice, const DeviceFacts& facts);

inline constexpr int kMmaFewTokens = 32;
inline constexpr int kMmaManyTokens = 128;
inline constexpr int kMmaThreads = 128;

WS_HOST_DEVICE constexpr int mma_blocks_an_sm(int tokens) {
  return tokens == kMmaFewTokens ? 3 : 2;
}

// Turing has no cp.async, so more stages would gain nothing.
WS_HOST_DEVICE constexpr int mma_stages(int tokens, int capability) {
  return capability < 80 ? 2 : tokens == kMmaFewTokens ? 5 : 3;
}

WS_HOST_DEVICE constexpr int mma_stage_bytes(int tokens, int bits) {
  return 2 * tokens * kChunkDepth + code_tile(bits, kChunkDepth, false).bytes();
}

Status launch_wgmma(const Plan& plan, const WgmmaParams& params, Stream stream);
Status launch_mma(const Plan& plan, Stream stream);

}  // namespace warpsmith::quantized
