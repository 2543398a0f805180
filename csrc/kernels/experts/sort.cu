// A counting sort of the slots by expert. Each warp takes a run of slots, and counts its experts.
// The sums of the counts before it then say where each of its slots goes, so the order never
// varies.
//
// With several blocks it runs twice, and the first time only leaves each block's counts.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/experts/slots.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

// Calls visit(slot, bin, its lanes) for the warp's slots, 32 at a time. A lane past the end has bin
// -1. The loads of several turns are in flight together.
template <class Visit>
WS_DEVICE void for_each_slot(const Choices& choices, Visit visit) {
  constexpr int kTurns = 4;
  const int warps = gridDim.x * kSlotWarps;
  const int run = (choices.slots + warps * kWarpSize - 1) / (warps * kWarpSize) * kWarpSize;
  const int begin = (blockIdx.x * kSlotWarps + threadIdx.x / kWarpSize) * run;
  const int end = smaller(begin + run, choices.slots);
  for (int first = begin + threadIdx.x % kWarpSize; first / kWarpSize * kWarpSize < end;
       first += kTurns * kWarpSize) {
    int bins[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int expert = choices[smaller(first + i * kWarpSize, end - 1)];
      bins[i] = first + i * kWarpSize >= end ? -1 : expert < 0 ? choices.groups : expert;
    }
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      visit(first + i * kWarpSize, bins[i], __match_any_sync(0xffffffffU, bins[i]));
      __syncwarp();
    }
  }
}

__global__ void __launch_bounds__(kSlotThreads)
    sort(const __grid_constant__ SortArgs args, int* block_counts, bool only_counts) {
  const int lane = threadIdx.x % kWarpSize;
  const int bins = args.choices.groups + 1;
  // [warp][bin], and then the size of each bin.
  int* const counts = dynamic_shared<int>();
  int* const sizes = counts + kSlotWarps * bins;
  int* const own = counts + threadIdx.x / kWarpSize * bins;
  const auto is_last_of = [&](unsigned lanes) { return lanes >> lane == 1; };
  for (int bin = lane; bin < bins; bin += kWarpSize) own[bin] = 0;
  __syncwarp();
  ptx::await_previous_grid();
  for_each_slot(args.choices, [&](int /*slot*/, int bin, unsigned lanes) {
    if (bin >= 0 && is_last_of(lanes)) own[bin] += __popc(lanes);
  });
  __syncthreads();

  // Each count becomes that of the bin's slots before the warp's.
  for (int bin = threadIdx.x; bin < bins; bin += kSlotThreads) {
    int before = 0;
    int after = 0;
#pragma unroll 32
    for (int block = 0; block < (only_counts || gridDim.x == 1 ? 0 : gridDim.x); ++block) {
      const int count = block_counts[block * bins + bin];
      before += block < blockIdx.x ? count : 0;
      after += block > blockIdx.x ? count : 0;
    }
#pragma unroll
    for (int warp = 0; warp < kSlotWarps; ++warp) {
      const int count = counts[warp * bins + bin];
      counts[warp * bins + bin] = before;
      before += count;
    }
    sizes[bin] = before + after;
    if (only_counts) block_counts[blockIdx.x * bins + bin] = before;
    if (!only_counts && blockIdx.x == 0 && bin < args.choices.groups)
      args.sizes[bin] = before + after;
  }
  if (only_counts) return;
  __syncthreads();
  for (int first = 0, total = 0; first < bins; first += kWarpSize) {
    const int size = first + lane < bins ? sizes[first + lane] : 0;
    const int end = total + warp_running_total(size);
    if (first + lane < bins) own[first + lane] += end - size;
    total = __shfl_sync(0xffffffffU, end, kWarpSize - 1);
  }
  __syncwarp();

  for_each_slot(args.choices, [&](int slot, int bin, unsigned lanes) {
    const int row = bin < 0 ? 0 : own[bin] + __popc(lanes & ((1U << lane) - 1));
    __syncwarp();
    if (bin < 0) return;
    if (is_last_of(lanes)) own[bin] = row + 1;
    args.rows[slot] = row;
    args.tokens[row] = slot / args.choices.top_k;
  });
}

Status launch(const SlotPlan<SortArgs>& plan, void* workspace, Stream stream) {
  const auto shared_bytes =
      static_cast<int>(sizeof(int) * (kSlotWarps + 1) * (plan.args.choices.groups + 1));
  const LaunchShape shape = LaunchShape{plan.blocks, kSlotThreads, shared_bytes}.starting_early();
  int* const counts = static_cast<int*>(workspace);
  if (plan.blocks > 1)
    WS_RETURN_IF_FAILED(
        launch_kernel("experts::sort", sort, shape, stream, plan.args, counts, true));
  return launch_kernel("experts::sort", sort, shape, stream, plan.args, counts, false);
}

}  // namespace warpsmith::experts
