// Says of each 64 x 64 cell of a mask whether it can be skipped, or taken as it is, and packs a
// boolean mask into bits.
//
// A warp takes a cell, and a lane two of its keys. What is broadcast is read once.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kSummaryThreads = 64;

template <class Element>
__global__ void __launch_bounds__(kSummaryThreads)
    mask_summary(const __grid_constant__ Problem problem) {
  constexpr int kBatch = 16;
  const Mask& mask = problem.mask;
  const Cells& cells = mask.cells;
  const int64_t cell = thread_in_grid() / kWarpSize;
  const int64_t matrix = cell / cells.keys / cells.queries;
  const int first_query = cell / cells.keys % cells.queries * kCellSize;
  const int first_key = cell % cells.keys * kCellSize + lane();
  const auto* corner = static_cast<const Element*>(mask.data) + matrix / cells.heads * mask.sample +
                       matrix % cells.heads * mask.head;
  ptx::await_previous_grid();
  if (cell >= cells.count()) return;

  // Past the edge, the last query and key stand in.
  const Element* columns[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    columns[i] = corner + smaller(first_key + i * kWarpSize, problem.keys - 1) * mask.key;
  // Where biases are everywhere, a cell's first row tells all, and the rest need not be read.
  if constexpr (sizeof(Element) > 1) {
    const float bias = as_bias(columns[0][first_query * mask.query]);
    if (__any_sync(kEveryLane, bias != 0 && bias != minus_infinity())) {
      if (lane() == 0) cells.flags[cell] = kCellShows | kCellAlters;
      return;
    }
  }
  bool alters = false;
  uint64_t of_key[2] = {};
#pragma unroll 1
  for (int base = 0; base < kCellSize; base += kBatch) {
    Element elements[kBatch][2];
#pragma unroll
    for (int row = 0; row < kBatch; ++row) {
      const int64_t offset = smaller(first_query + base + row, problem.queries - 1) * mask.query;
#pragma unroll
      for (int i = 0; i < 2; ++i) elements[row][i] = columns[i][offset];
    }
    uint32_t shown[2] = {};
    uint2 of_query{};
#pragma unroll
    for (int row = 0; row < kBatch; ++row) {
      uint32_t words[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float bias = as_bias(elements[row][i]);
        alters = alters || bias != 0;
        shown[i] |= (bias != minus_infinity() ? 1U : 0U) << row;
        if (sizeof(Element) == 1) words[i] = __ballot_sync(kEveryLane, bias == 0);
      }
      if (sizeof(Element) == 1 && lane() == row) of_query = {words[0], words[1]};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) of_key[i] |= uint64_t{shown[i]} << base;
    if (cells.bits[0] != nullptr && lane() < kBatch)
      cells.bits[0][cell * kCellSize + base + lane()] = uint64_t{of_query.y} << 32 | of_query.x;
  }
  if (cells.bits[1] != nullptr) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      cells.bits[1][cell * kCellSize + i * kWarpSize + lane()] = of_key[i];
  }
  const bool any_shown = __any_sync(kEveryLane, (of_key[0] | of_key[1]) != 0);
  const bool any_altered = __any_sync(kEveryLane, alters);
  if (lane() == 0)
    cells.flags[cell] = (any_shown ? kCellShows : 0) | (any_altered ? kCellAlters : 0);
}

Status launch_mask_summary(const Problem& problem, Stream stream) {
  const Mask& mask = problem.mask;
  if (mask.data == nullptr) return {};
  const LaunchShape shape{ceil_div(mask.cells.count(), kSummaryThreads / kWarpSize),
                          kSummaryThreads};
  const auto launch_for = [&](auto tag) {
    return launch_kernel("attention::mask_summary", mask_summary<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem);
  };
  return mask.is_additive() ? dispatch_floating(mask.dtype, launch_for)
                            : launch_for(Tag<uint8_t>{});
}

}  // namespace warpsmith::attention
