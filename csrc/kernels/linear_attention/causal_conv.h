// A short depthwise convolution over each sequence's earlier tokens, perhaps with SiLU.
//
// The input is [B, T, C], with contiguous channels. The weight is [C, width] and the bias [C], both
// contiguous and of any floating dtype. A state is a sequence's last width - 1 inputs, as a
// contiguous [width - 1, C] of the input's dtype. Results are contiguous. Blanks are as the delta
// rule's.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/linear_attention/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::linear_attention {

enum class Packs : uint8_t { kScalar, kVectorized };
inline constexpr VariantNames<Packs, 2> kPackVariants{{"scalar", "vectorized"}};

inline constexpr int kTaps = 4;  // narrower filters leave the first ones out
inline constexpr int kConvThreads = 128;
inline constexpr int kConvPack = 4;  // channels of a thread
// The tokens of a thread. The backward pass writes five sums for each such run.
inline constexpr int kConvRun = 32;
inline constexpr int kConvGradientRun = 64;

struct ConvArgs {
  TensorView input;
  TensorView weight;
  TensorView bias;  // none, if it has no data
  Sequences sequences;
  const void* initial_state = nullptr;  // zeros, if null
  bool has_silu = false;
  void* output = nullptr;
  void* final_state = nullptr;  // it may be the initial one

  // With this, the call is the backward pass: `output` and `final_state` get the gradients of the
  // input and of the initial state.
  std::optional<TensorView> of_output;
  const void* of_final_state = nullptr;  // zeros, if null
  // [sequences.pieces(kConvGradientRun), kTaps + 1, C]. Summed over its first axis, it has the
  // gradients of the taps, and then the bias's.
  float* of_parameters = nullptr;
};

struct ConvProblem {
  Sequences sequences;
  int channels = 0;
  int width = 0;
  int blocks_across = 0;
  bool has_silu = false;
  Heads input;
  Heads weight;
  Heads bias;
  const void* initial_state = nullptr;
  Heads output;
  void* final_state = nullptr;
  Heads of_output;
  const void* of_final_state = nullptr;
  float* of_parameters = nullptr;
};

struct ConvPlan {
  Packs variant = Packs::kScalar;
  bool is_gradient = false;
  int64_t blocks = 0;
  ConvProblem problem;
  size_t workspace_bytes = 0;
};

WS_API Selection<ConvPlan> select(const ConvArgs& args, const DeviceFacts& facts,
                                  std::optional<Packs> variant = std::nullopt);
WS_API Status launch(const ConvPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::linear_attention
