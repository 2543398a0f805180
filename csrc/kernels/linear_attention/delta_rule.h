// The gated delta rule. A head has a float32 state S of [Dk, Dv], and for each token
//
//   S *= exp(g);   S += outer(k, beta * (v - k S));   output = scale * q S
//
// Queries and keys are [B, T, Hk, Dk], and values are [B, T, Hv, Dv], where Hk divides Hv. They
// have one dtype and a contiguous last axis. g and beta are [B, T, Hv], of any floating dtype and
// strides. Results and states are contiguous. Tokens outside every packed sequence give zeros, as
// does a slot of -1. Bounds that make no sense, and any other slot that does not exist, give NaN.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/linear_attention/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::linear_attention {

enum class Variant : uint8_t { kRecurrent, kChunked, kWgmma };
inline constexpr VariantNames<Variant, 3> kVariants{{"recurrent", "chunked", "wgmma"}};

struct Inputs {
  TensorView query;
  TensorView key;
  TensorView value;
  TensorView log_decay;
  TensorView beta;
  Sequences sequences;
  const float* initial_state = nullptr;  // zeros, if null
  float scale = 1;
  bool normalises = false;  // queries and keys become x / sqrt(sum(x * x) + 1e-6)
  // Null, or record_bytes() of aligned memory. The forward pass leaves there what it has worked out
  // for each chunk, which spares the backward pass a seventh of its time.
  void* records = nullptr;
};

struct Args {
  Inputs inputs;
  void* output = nullptr;
  float* final_state = nullptr;  // it may be the initial one
  GateParameters gate_parameters;
};

// Each gradient is contiguous, and has its input's dtype.
struct GradientArgs {
  Inputs inputs;
  TensorView of_output;
  const float* of_final_state = nullptr;  // zeros, if null
  void* of_query = nullptr;
  void* of_key = nullptr;
  void* of_value = nullptr;
  void* of_log_decay = nullptr;
  void* of_beta = nullptr;
  float* of_initial_state = nullptr;  // if wanted
};

// Where each part of the workspace begins. A part that is not needed is empty.
struct WorkspaceLayout {
  size_t records = 0;
  size_t unit_query = 0;
  size_t unit_key = 0;
  size_t states = 0;
  size_t of_states = 0;
  size_t residuals = 0;
  size_t parts[4] = {};  // of the gradients of the queries, the keys, g and beta
};

struct Plan {
  Variant variant = Variant::kRecurrent;
  bool is_gradient = false;
  bool is_prepared = false;  // the records are the forward pass's
  Problem problem;
  int stages = 1;         // chunks in shared memory, for a scan that reads the queries
  int replay_stages = 1;  // and for one that does not
  WorkspaceLayout layout;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Selection<Plan> select(const GradientArgs& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// 0 if the variant that select() chooses by itself keeps none.
WS_API size_t record_bytes(const Inputs& inputs, const DeviceFacts& facts);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::linear_attention
