#include "kernels/experts/route.h"

namespace warpsmith::experts {
namespace {

template <class Args>
Selection<SlotPlan<Args>> with_blocks(const Args& args, int64_t blocks) {
  if (blocks > INT32_MAX) return Refusal{"it needs more blocks than a grid holds"};
  return SlotPlan<Args>{args, blocks};
}

}  // namespace

Selection<SlotPlan<SortArgs>> select(const SortArgs& args, const DeviceFacts& /*facts*/) {
  // Up to here one block is sooner done than a second launch.
  constexpr int kSlotsInOneBlock = 2048;
  // Each block adds up all the others' counts.
  constexpr int kMostBlocks = 128;
  const Choices& choices = args.choices;
  if (choices.groups > kMostExperts) return Refusal{"there are more than 1,024 experts"};
  if (choices.slots <= kSlotsInOneBlock) return SlotPlan<SortArgs>{args, 1};
  const int64_t blocks =
      smaller<int64_t>(ceil_div(choices.slots, kSlotsInOneBlock / 2), kMostBlocks);
  return SlotPlan<SortArgs>{args, blocks, sizeof(int) * blocks * (choices.groups + 1)};
}

Selection<SlotPlan<CombineArgs>> select(const CombineArgs& args, const DeviceFacts& /*facts*/) {
  const int64_t warps = args.choices.slots / args.choices.top_k *
                        ceil_div(args.width, int64_t{kWarpSize} * vector_width(args.dtype));
  return with_blocks(args, ceil_div(warps, kSlotWarps));
}

Selection<SlotPlan<GateArgs>> select(const GateArgs& args, const DeviceFacts& /*facts*/) {
  return with_blocks(args, ceil_div(args.choices.slots, kSlotWarps));
}

Selection<SlotPlan<GroupSumArgs>> select(const GroupSumArgs& args, const DeviceFacts& /*facts*/) {
  const Dims& sizes = args.output.sizes;
  if (larger(args.rows, sizes[1]) > kMostRows)
    return Refusal{"there are more than 63 million rows or columns"};
  return with_blocks(
      args, sizes[0] * ceil_div(sizes[1], int64_t{kWarpSize} * vector_width(args.output.dtype)));
}

Selection<RoutePlan> select(const RouteArgs& args, const DeviceFacts& /*facts*/,
                            std::optional<RouteVariant> /*variant*/) {
  if (args.groups < 1 || args.experts % args.groups != 0 || args.top_groups < 1 ||
      args.top_groups > args.groups || args.top_k < 1 ||
      args.top_k > args.experts / args.groups * args.top_groups) {
    return Refusal{"the groups do not fit the experts, or hold fewer than top_k"};
  }
  if (args.experts > kMostExperts || args.top_k > kWarpSize || args.groups > kWarpSize)
    return Refusal{"there are more than 1,024 experts, 32 choices or 32 groups"};
  const auto planned = with_blocks(args, ceil_div(args.tokens, kSlotWarps));
  if (!planned) return Refusal{planned.reason()};
  return RoutePlan{planned.plan()};
}

}  // namespace warpsmith::experts
