#include "kernels/sampling/sampling.h"

namespace warpsmith::sampling {

Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                       std::optional<Variant> /*variant*/) {
  constexpr int64_t kLargest = 1 << 24;
  const TensorView& logits = args.logits;
  if (!is_floating(logits.dtype) || logits.rank() != 2 || logits.sizes[1] == 0 ||
      (logits.strides[1] != 1 && logits.sizes[1] > 1)) {
    return Refusal{"the logits are not a floating matrix with contiguous rows that hold something"};
  }
  if (larger(logits.sizes[0], logits.sizes[1]) > kLargest)
    return Refusal{"a dimension has more than 2^24 entries"};
  // One SM takes about a microsecond for each 8,000 logits, and a second kernel about two.
  constexpr int64_t kFewestToSpread = 1 << 15;
  const bool spreads = logits.sizes[1] >= kFewestToSpread && 4 * logits.sizes[0] <= facts.sm_count;
  return Plan{Variant::kBlock,
              logits.dtype,
              logits.data,
              logits.strides[0],
              static_cast<int>(logits.sizes[0]),
              static_cast<int>(logits.sizes[1]),
              args.draws,
              args.seen,
              args.slots,
              args.chosen,
              args.log_probs,
              spreads ? static_cast<size_t>(logits.sizes[0]) * kLikeliest * 8 : 0};
}

Selection<AdvancePlan> select(const AdvanceArgs& args, const DeviceFacts& /*facts*/,
                              std::optional<Variant> /*variant*/) {
  if (args.turns < 1 || args.rows > args.most_rows) return Refusal{"the mailbox is too small"};
  return AdvancePlan{Variant::kBlock, args};
}

Selection<RedraftPlan> select(const RedraftArgs& args, const DeviceFacts& /*facts*/,
                              std::optional<Variant> /*variant*/) {
  if (args.turns < 1 || args.tokens > args.most_tokens) return Refusal{"the outbox is too small"};
  if (args.table_rows < args.rows || args.entries < 1 || args.page_size < 1)
    return Refusal{"the page table is too small"};
  return RedraftPlan{Variant::kBlock, args};
}

}  // namespace warpsmith::sampling
