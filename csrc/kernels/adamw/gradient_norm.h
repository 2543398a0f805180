// The Euclidean norm of many arrays together, for clipping. Sums are float32, and the same on every
// run.
#pragma once

#include "kernels/adamw/adamw.h"

namespace warpsmith::adamw {

struct Array {
  const void* data = nullptr;
  int64_t count = 0;
};

struct NormArgs {
  DType dtype = DType::kFloat32;
  std::vector<Array> arrays;
  float* norm = nullptr;
};

// Of one thread block, which leaves a sum in the workspace.
inline constexpr int kNormElements = 1 << 15;

struct NormPlan {
  Variant variant = Variant::kFused;
  NormArgs args;  // without empty arrays
  size_t workspace_bytes = 0;
};

WS_API Selection<NormPlan> select(const NormArgs& args, const DeviceFacts& facts,
                                  std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const NormPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::adamw
