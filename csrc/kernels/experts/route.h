// A router's choice of experts, from its logits, and the gradient of the logits.
//
// A token takes the top_k experts by score plus bias, the best first. Of equal ones the lower index
// wins, and NaN counts as the largest. With groups, it chooses only within its `top_groups` best. A
// group is as good as its best expert or, with a bias, as the sum of its best two.
#pragma once

#include "kernels/experts/slots.h"

namespace warpsmith::experts {

enum class RouteVariant : uint8_t { kWarp };
inline constexpr VariantNames<RouteVariant, 1> kRouteVariants{{"warp"}};

// All are contiguous.
struct RouteArgs {
  Numbers logits;  // [tokens, experts]
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  bool is_sigmoid = false;  // or else softmax
  bool normalizes = false;  // the chosen scores, to a sum of 1
  float scale = 1;
  int64_t* chosen = nullptr;  // [tokens, top_k]
  float* weights = nullptr;   // the same
  Numbers bias;               // [experts]
  int64_t groups = 1;
  int64_t top_groups = 1;
  // If set, `chosen` is read, `weights` has their gradient, and this gets that of the logits.
  void* of_logits = nullptr;
};

struct RoutePlan : SlotPlan<RouteArgs> {
  RouteVariant variant = RouteVariant::kWarp;
};

WS_API Selection<RoutePlan> select(const RouteArgs& args, const DeviceFacts& facts,
                                   std::optional<RouteVariant> variant = std::nullopt);
WS_API Status launch(const RoutePlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::experts
