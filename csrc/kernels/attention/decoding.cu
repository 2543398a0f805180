// Few queries against many keys, in equal shares for all warps. Memory bandwidth bounds it.
//
// The keys of all sequences are laid end to end and cut into equal ranges, by the lengths that the
// GPU finds, so uneven sequences cost nothing and the grid never changes. A warp takes one range of
// one head; its neighbours take the other heads of the same tokens. A second kernel merges the
// sequences that were cut, and those whose shared keys were read once for a whole bundle.
#include "kernels/attention/decoding.cuh"

#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

// The chunks of one sample that lie in a range.
struct Stretch {
  int sample;
  int first_chunk;
  int end_chunk;
  int part;   // its number among all stretches
  int parts;  // of the sample, from this one on
  bool is_first;
};

// Calls visit(stretch) with each of the range's, for as long as that returns true.
template <class Visit>
WS_DEVICE void for_each_stretch(const Problem& problem, const Paging& paging, int most_ranges,
                                int range, Visit visit) {
  const auto cost_of = [&](int sample) {
    if (sample >= problem.samples) return 0;
    const SeenKeys seen(problem, paging, sample);
    return seen.rows.queries.length > 0 ? kChunksToStart + seen.chunks() : 0;
  };
  int total = 0;
  for (int sample = lane(); sample < problem.samples; sample += kWarpSize) total += cost_of(sample);
  total = __shfl_sync(kEveryLane, warp_running_total(total), kWarpSize - 1);
  const Ranges ranges{total, smaller(most_ranges, total / kFewestChunks)};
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
      // The range and the sample both rise along the keys, so no two stretches have the same sum.
      if (!visit(Stretch{base + owner, larger(from - start, 0), smaller(to, end) - start,
                         range + base + owner, ranges.holding(end - 1) - range + 1, start >= from}))
        return;
    }
  }
}

// Asks L2 for one head's keys and values from `first` on. A lane takes a token.
WS_DEVICE void prefetch_keys(const Problem& problem, const Paging& paging, int sequence, int head,
                             int first, int end) {
  const int element_bytes = size_of(paging.dtype);
#pragma unroll 1
  for (int key = first + lane(); key < end; key += kWarpSize) {
    const auto [entry, token] = paging.page_size.divide_as<uint32_t>(key);
    const int page = paging.table[sequence * paging.table_pitch + entry];
    if (page < 0 || page >= paging.pages) continue;
    const auto prefetch = [&, token = token](const Heads& heads) {
      ptx::prefetch_to_l2(
          static_cast<const char*>(heads.data) + heads.offset(page, head, token) * element_bytes,
          heads.width * element_bytes);
    };
    prefetch(problem.key);
    prefetch(problem.value);
  }
}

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
    // The lengths, the pages and the keys each wait for the one before, so the warp goes that way
    // once while the previous kernel runs. If that still changes them, L2 gets the wrong keys.
    if (kCodeCapability >= 90 && split.prefetched_keys > 0) {
      for_each_stretch(problem, paging, split.ranges, range, [&](const Stretch& stretch) {
        const SeenKeys seen(problem, paging, stretch.sample);
        const int first = seen.begin + stretch.first_chunk * kChunkKeys;
        const int end = smaller(seen.end, seen.begin + stretch.end_chunk * kChunkKeys);
        prefetch_keys(problem, paging, seen.sequence, key_head, first,
                      smaller(end, first + split.prefetched_keys));
        return false;
      });
    }
    ptx::await_previous_grid();

    for_each_stretch(
        problem, paging, split.ranges, ptx::opaque(range), [&](const Stretch& stretch) {
          if (split.parts != nullptr && first_row == 0 && stretch.is_first && lane() == 0)
            reinterpret_cast<int2*>(split.parts)[stretch.sample] = {stretch.part, stretch.parts};
          const bool is_whole = stretch.is_first && stretch.parts == 1 && paging.bundles == nullptr;
          // Opaque, or what follows from it is kept through both loops, and wide heads spill.
          attend<Engine>(problem, paging, split,
                         {ptx::opaque(stretch.sample), ptx::opaque(key_head), first_row,
                          (key_head + 1) * group_rows, stretch.first_chunk, stretch.end_chunk,
                          is_whole ? nullptr : split.partial(problem, stretch.part, first_row)});
          return true;
        });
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
