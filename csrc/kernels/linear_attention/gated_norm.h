// rms_norm(input) * weight * activation(gate), over rows as short as a head.
//
// The input and the gate are [rows, width] of one dtype, with contiguous rows. The weight is a
// contiguous [width] of any floating dtype. Results are contiguous.
#pragma once

#include "kernels/linear_attention/causal_conv.h"

namespace warpsmith::linear_attention {

inline constexpr int kNormThreads = 256;
inline constexpr int kWidestTeam = 1024;

struct NormArgs {
  TensorView input;
  TensorView gate;
  TensorView weight;
  float epsilon = 0;
  bool has_silu = true;  // or else the sigmoid
  void* output = nullptr;

  // With this, the call is the backward pass, and `output` gets the input's gradient.
  std::optional<TensorView> of_output;
  void* of_gate = nullptr;
  // [weight_parts(rows, width, facts), width], to be summed over its first axis.
  float* of_weight = nullptr;
};

struct NormProblem {
  int64_t rows = 0;
  int width = 0;
  int team = 1;       // threads that share a row, a pack each
  int64_t teams = 0;  // each takes the rows that lie this many apart
  float epsilon = 0;
  bool has_silu = true;
  Heads input;
  Heads gate;
  Heads weight;
  Heads of_output;
  void* output = nullptr;
  void* of_gate = nullptr;
  float* of_weight = nullptr;
};

struct NormPlan {
  Packs variant = Packs::kScalar;
  bool is_gradient = false;
  int threads = 0;
  int64_t blocks = 0;
  NormProblem problem;
  size_t workspace_bytes = 0;
};

WS_API int64_t weight_parts(int64_t rows, int64_t width, const DeviceFacts& facts);
WS_API Selection<NormPlan> select(const NormArgs& args, const DeviceFacts& facts,
                                  std::optional<Packs> variant = std::nullopt);
WS_API Status launch(const NormPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::linear_attention
