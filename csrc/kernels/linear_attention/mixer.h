// All of a linear attention layer between its projections, for one token of each sequence: the
// convolution with SiLU, the gates, the delta rule on normalised queries and keys, and the gated
// norm.
//
// The input is [B, C], and has all queries, then all keys, then all values. The gate is [B, Hv,
// Dv], and g and beta are [B, Hv], not yet activated. All four have one dtype and a contiguous last
// axis. The parameters are contiguous, and no kernel that may still be running writes to them.
#pragma once

#include "kernels/linear_attention/causal_conv.h"

namespace warpsmith::linear_attention {

enum class Mixing : uint8_t { kFused };
inline constexpr VariantNames<Mixing, 1> kMixerVariants{{"fused"}};

inline constexpr int kWidestMixedHead = 128;

struct MixerArgs {
  TensorView input;
  TensorView gate;
  TensorView log_decay;
  TensorView beta;
  TensorView filter;  // [C, width]
  GateParameters gate_parameters;
  TensorView norm_weight;
  float epsilon = 0;
  int64_t key_width = 0;
  Sequences sequences;  // with slots
  void* conv_states = nullptr;
  float* states = nullptr;
  void* output = nullptr;
};

struct MixerProblem {
  // Its `value` is the whole input.
  Problem rule;
  Heads gate;
  Heads filter;
  Heads norm_weight;
  int width = 0;
  int channels = 0;
  float epsilon = 0;
  void* conv_states = nullptr;
};

struct MixerPlan {
  Mixing variant = Mixing::kFused;
  MixerProblem problem;
  int64_t blocks = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<MixerPlan> select(const MixerArgs& args, const DeviceFacts& facts,
                                   std::optional<Mixing> variant = std::nullopt);
WS_API Status launch(const MixerPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::linear_attention
