// The steps around an expert layer's products. A slot is one of a token's choices, and has one row
// in the order of the experts. Matrices are contiguous, and of one floating dtype.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/experts/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::experts {

inline constexpr int kMostExperts = 1024;

// A stable sort. Slots whose expert is not here come last.
struct SortArgs {
  Choices choices;
  int* sizes = nullptr;   // [groups]
  int* rows = nullptr;    // [slots]: each slot's row
  int* tokens = nullptr;  // [slots]: each row's token
};

// output[token] = residual[token] + the sum over its slots of weights[slot] * input[rows[slot]], in
// the order of the slots. An expert that is elsewhere adds nothing, and one out of range NaN.
struct CombineArgs {
  DType dtype = DType::kFloat32;
  Choices choices;
  int width = 0;
  const void* input = nullptr;
  const int* rows = nullptr;  // null if each slot has the row of its own number
  Numbers weights;            // none for ones
  const void* residual = nullptr;
  void* output = nullptr;
};

// activated = gate(sums) or, given the gradient before the routing weights, the backward pass:
//
//   activated       weights[slot] * gate(sums), which may replace `grad`
//   of_sums         the gradient of the sums
//   of_weights      grad · gate(sums), and with a bias also output_grad[token] · bias[expert]
//   sorted_weights  weights[slot], in the order of the rows
struct GateArgs {
  DType dtype = DType::kFloat32;
  Choices choices;
  const int* rows = nullptr;
  Gate gate;
  int width = 0;  // of `activated`; the sums have twice that
  const void* sums = nullptr;
  void* activated = nullptr;

  const void* grad = nullptr;
  Numbers weights;
  void* of_sums = nullptr;
  Numbers of_weights;
  const void* bias = nullptr;
  const void* output_grad = nullptr;
  int output_width = 0;
  float* sorted_weights = nullptr;  // or null
};

// output[group] = the sum over its rows of factors[row] * input[row]: a bias's gradient.
struct GroupSumArgs {
  TensorView input;
  const int* tokens = nullptr;     // for each row, that of the input; null if that is the same
  const float* factors = nullptr;  // null for ones
  const int* sizes = nullptr;
  int64_t rows = 0;
  TensorView output;  // [groups, width]
};

template <class Args>
struct SlotPlan {
  Args args;
  int64_t blocks = 0;
  size_t workspace_bytes = 0;
};

inline constexpr int kSlotWarps = 8;
inline constexpr int kSlotThreads = kSlotWarps * kWarpSize;

WS_API Selection<SlotPlan<SortArgs>> select(const SortArgs& args, const DeviceFacts& facts);
WS_API Selection<SlotPlan<CombineArgs>> select(const CombineArgs& args, const DeviceFacts& facts);
WS_API Selection<SlotPlan<GateArgs>> select(const GateArgs& args, const DeviceFacts& facts);
WS_API Selection<SlotPlan<GroupSumArgs>> select(const GroupSumArgs& args, const DeviceFacts& facts);
WS_API Status launch(const SlotPlan<SortArgs>& plan, void* workspace, Stream stream);
WS_API Status launch(const SlotPlan<CombineArgs>& plan, void* workspace, Stream stream);
WS_API Status launch(const SlotPlan<GateArgs>& plan, void* workspace, Stream stream);
WS_API Status launch(const SlotPlan<GroupSumArgs>& plan, void* workspace, Stream stream);

}  // namespace warpsmith::experts
