// An expert layer's products for a few tokens, which need no sort. Only the chosen experts' weights
// are read.
#pragma once

#include "kernels/experts/grouped.h"
#include "kernels/experts/route.h"

namespace warpsmith::experts {

enum class StreamingVariant : uint8_t { kStreaming };
inline constexpr VariantNames<StreamingVariant, 1> kStreamingVariants{{"streaming"}};

// With a gate, it is the layer's first product: the input has a row for each token, and the output
// one for each slot. Without, it is the second, and must come straight after the first in the
// stream. Its input has a row for each slot, and so has its output, unless there are `weights`.
struct StreamingArgs {
  TensorView input;  // float16 or bfloat16
  Choices choices;
  Stack weight;  // K is contiguous
  const void* bias = nullptr;
  TensorView output;  // contiguous
  std::optional<Gate> gate;
  // The output is then each token's sum, as CombineArgs gives it.
  Numbers weights;
  const void* residual = nullptr;
  // With a router's logits, [tokens, groups], each warp routes its token by itself, as `route`
  // would with a softmax. The choices' experts and `weights` are then not needed.
  Numbers logits;
  bool normalizes = false;
};

// Only the largest GPUs have room for a dense layer's ring beside whole rows of the input.
WS_HOST_DEVICE constexpr int ring_stages(int capability) {
  const int dense = projection::ring_stages(capability);
  return capability >= 90 && capability < 120 ? dense : smaller(dense, 3);
}

// Of a block: each is the sums of one warp, for one tile and one row.
inline constexpr int kMostSums = 128;
inline constexpr int kMostRoutedExperts = 256;
// A block then reads all of one token's experts, a warp or more each.
inline constexpr int kMostSummedSlots = projection::kMostWarps;

struct StreamingProblem {
  // The experts' weights as one matrix. A pair is a gate and its up, or else two neighbours.
  // Its slices are those of one expert.
  projection::Problem matrix;
  Choices choices;
  int expert_pairs = 0;
  Divisor slots_a_row;  // of the input
  int staged_rows = 0;
  bool gated = false;
  Gate gate;
  Numbers weights;
  RouteArgs router;

  WS_HOST_DEVICE bool routes() const { return router.logits.data != nullptr; }
  WS_HOST_DEVICE bool sums_slots() const { return !gated && (weights.data != nullptr || routes()); }
};

struct StreamingPlan {
  StreamingVariant variant = StreamingVariant::kStreaming;
  DType dtype = DType::kBFloat16;
  StreamingProblem problem;
  int run_units = 0;
  int blocks = 0;
  int shared_bytes = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<StreamingPlan> select(const StreamingArgs& args, const DeviceFacts& facts,
                                       std::optional<StreamingVariant> variant = std::nullopt);
WS_API Status launch(const StreamingPlan& plan, void* workspace, Stream stream);

// Whether that is faster than sorting the slots for a grouped kernel.
WS_API bool should_stream(const Choices& choices);
// Whether the second product should add up each token's slots too. It then reads an expert again
// for each token that has chosen it.
WS_API bool should_sum_slots(const Choices& choices);

}  // namespace warpsmith::experts
