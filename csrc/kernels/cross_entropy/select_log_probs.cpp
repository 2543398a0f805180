#include <algorithm>

#include "kernels/cross_entropy/log_probs.h"

namespace warpsmith::cross_entropy {

Selection<LogProbPlan> select(const LogProbArgs& args, const DeviceFacts& /*facts*/,
                              std::optional<LogProbVariant> /*variant*/) {
  constexpr int64_t kMostClasses = 1 << 30;
  // So that the block's reduction is a small part of its work.
  constexpr int kVectorsAThread = 8;
  const TensorView& logits = args.logits;
  if (!is_floating(logits.dtype) || logits.rank() != 2 ||
      (logits.sizes[1] > 1 && logits.strides[1] != 1))
    return Refusal{"the logits are not a floating matrix with contiguous rows"};
  if (logits.sizes[0] > INT32_MAX || args.classes > kMostClasses)
    return Refusal{"there are more than 2^31 rows or 2^30 classes"};
  const bool is_whole = args.first_class == 0 && logits.sizes[1] == args.classes;
  const bool is_part = args.first_class >= 0 && args.first_class + logits.sizes[1] <= args.classes;
  if (!(args.log_probs == nullptr ? is_part : is_whole))
    return Refusal{"the logits are not those of the given classes"};
  const int64_t warps =
      ceil_div(logits.sizes[1], int64_t{kWarpSize} * kVectorsAThread * vector_width(logits.dtype));
  return LogProbPlan{
      LogProbVariant::kBlock, args,
      kWarpSize * static_cast<int>(std::clamp<int64_t>(warps, 1, kMostLogProbWarps))};
}

}  // namespace warpsmith::cross_entropy
