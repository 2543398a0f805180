// The steps around cross_entropy.h: from the rows' losses to one, and from gradients that were
// formed ahead to those that autograd asks for.
#pragma once

#include "kernels/cross_entropy/cross_entropy.h"

namespace warpsmith::cross_entropy {

// Without `losses` it writes only the totals, which a gradient may need before there are any.
struct TotalArgs {
  Labels labels;
  DType dtype = DType::kFloat32;  // of the logits
  int64_t rows = 0;
  int64_t classes = 0;
  bool averages = false;  // the divisor is the sum of the targets' weights, and not 1
  Totals* totals = nullptr;
  const float* losses = nullptr;
  PerRow result;
};

struct TotalPlan {
  TotalArgs args;
  int blocks = 0;  // of a first kernel, for many rows
  size_t workspace_bytes = 0;
};

WS_API Selection<TotalPlan> select(const TotalArgs& args, const DeviceFacts& facts);
WS_API Status launch(const TotalPlan& plan, void* workspace, Stream stream);

// output = input * factor, in float32. Both are contiguous and 16-byte aligned, and the input is
// float32 or of the output's dtype.
struct ScaleArgs {
  TensorView input;
  TensorView output;
  PerRow factor;
};

struct ScalePlan {
  ScaleArgs args;
  size_t workspace_bytes = 0;
};

WS_API Selection<ScalePlan> select(const ScaleArgs& args, const DeviceFacts& facts);
WS_API Status launch(const ScalePlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::cross_entropy
