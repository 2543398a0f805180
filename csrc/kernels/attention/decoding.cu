// Few queries against many keys, in equal shares for all warps. Memory bandwidth bounds it.
//
// The keys of all sequences are laid end to end and cut into equal ranges, by the lengths that the
// GPU finds, so uneven sequences cost nothing and the grid never changes. A warp takes one range of
// one head; its neighbours take the other heads of the same tokens. A second kernel merges the
// sequences that were cut.
#include "kernels/attention/decoding.cuh"

#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

template <class Engine>
__global__ void __launch_bounds__(kMostDecodingWarps* kWarpSize, 1)
    decoding(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
             const __grid_constant__ Split split) {
  if constexpr (kIsBuilt<Engine>) {
    const int worker = __shfl_sync(kEveryLane, static_cast<int>(thread_in_grid() / kWarpSize), 0);
    const int range = worker / split.streams;
    const int key_head = worker % split.streams / split.row_tiles;
    const int group_rows = problem.group * problem.queries;
    const int first_row = key_head * group_rows + worker % split.row_tiles * kWarpRows;
    const auto cost_of = [&](int sample) {
      if (sample >= problem.samples) return 0;
      const SeenKeys seen(problem, paging, sample);
      return seen.rows.queries.length > 0 ? kChunksToStart + seen.chunks() : 0;
    };
    // Three loads wait for each other before the first key comes, so the first two start early.
    if (paging.lengths != nullptr) {
      const int64_t entry = thread_in_grid() * (kSectorBytes / sizeof(int));
      if (entry < problem.samples) ptx::prefetch_to_l2(paging.lengths + entry);
      const int width = paging.page_size.divide_as<uint32_t>(problem.keys).quotient;
      if (entry < (problem.samples - 1) * paging.table_pitch + width)
        ptx::prefetch_to_l2(paging.table + entry);
    }
    ptx::await_previous_grid();

    int total = 0;
    for (int sample = lane(); sample < problem.samples; sample += kWarpSize)
      total += cost_of(sample);
    total = __shfl_sync(kEveryLane, warp_running_total(total), kWarpSize - 1);
    const Ranges ranges{total, smaller(split.ranges, total / kFewestChunks)};
    if (range >= ranges.count) return;
    const int from = ranges.start(range);
    const int to = ranges.start(range + 1);

    // Each lane places one of the next 32 sequences.
    for (int base = 0, before = 0; base < problem.samples && before < to; base += kWarpSize) {
      const int cost = cost_of(base + lane());
      const int lane_end = before + warp_running_total(cost);
      const int lane_start = lane_end - cost + kChunksToStart;
      before = __shfl_sync(kEveryLane, lane_end, kWarpSize - 1);
      uint32_t met = __ballot_sync(kEveryLane, cost > 0 && lane_start < to && lane_end > from);
      for (; met != 0; met &= met - 1) {
        const int owner = __ffs(met) - 1;
        const int start = __shfl_sync(kEveryLane, lane_start, owner);
        const int end = __shfl_sync(kEveryLane, lane_end, owner);
        // Both rise along the keys, so no two segments have the same sum.
        const int part = range + base + owner;
        if (split.parts != nullptr && first_row == 0 && start >= from && lane() == 0)
          reinterpret_cast<int2*>(split.parts)[base + owner] = {
              part, ranges.holding(end - 1) - range + 1};
        const bool is_cut = start < from || end > to;
        // Opaque, or what follows from it is kept through both loops, and wide heads spill.
        attend<Engine>(problem, paging, split,
                       {base + owner, ptx::opaque(key_head), first_row, (key_head + 1) * group_rows,
                        larger(from - start, 0), smaller(to, end) - start,
                        is_cut ? split.partial(problem, part, first_row) : nullptr});
      }
    }
  }
}

Status launch_decoding(const Plan& plan, Stream stream) {
  const auto launch_for = [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
    return launch_kernel("attention::decoding", decoding<Engine>, shape.starting_early(), stream,
                         plan.problem, plan.paging, plan.split);
  };
  const DType dtype = plan.problem.dtype;
  const auto launch_on_tensor_cores = [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    if (plan.paging.dtype != DType::kBits8) return launch_for(tag);
    return launch_for(Tag<Fp8Engine<typename Engine::Element, Engine::kWidth>>());
  };
  WS_RETURN_IF_FAILED(plan.tensor_cores
                          ? dispatch_engine<true>(dtype, plan.width, launch_on_tensor_cores)
                          : dispatch_engine<false>(dtype, plan.width, launch_for));
  return launch_merge(plan, stream);
}

}  // namespace warpsmith::attention
