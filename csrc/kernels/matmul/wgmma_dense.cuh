// The Hopper kernel as it is put together for operands that are not unpacked: 16 bits, or fp8.
#pragma once

#include "kernels/matmul/wgmma.cuh"
#include "kernels/matmul/wgmma_fp8.cuh"
#include "kernels/matmul/wgmma_mainloop.cuh"
#include "kernels/matmul/wgmma_scheduler.cuh"
#include "kernels/matmul/wgmma_swapped.cuh"

namespace warpsmith::matmul {

// kWgmmaShapes[Index], as constants that device code can use.
template <int Index>
struct Shape {
  static constexpr WgmmaShape kShape = kWgmmaShapes[Index];
  static constexpr int kGroups = kShape.groups;
  static constexpr int kGroupRows = kShape.group_rows;
  static constexpr int kRows = kShape.rows();
  static constexpr int kColumns = kShape.columns;
  static constexpr bool kAlternating = kShape.alternating;
  static constexpr int kBlocksAnSm = kShape.shares_sm() ? 2 : 1;
  static constexpr int kThreads = kShape.threads();
  static constexpr bool kMovesRegisters = kShape.moves_registers();
  static constexpr bool kCanGate = kShape.can_gate();
  static constexpr bool kCanSwap = kShape.can_swap();
  static constexpr bool kCanPair = kShape.can_pair();
  static constexpr bool kHasSpareRegisters = kShape.has_spare_registers();
  static constexpr int kStoreColumns = kShape.store_columns();
  static constexpr int kStoreBytes = kShape.store_bytes();
  static constexpr int kRaggedPitch = kShape.ragged_pitch();
  // A thread's sums, as ptx::wgmma lays them out, for each 64 rows.
  static constexpr int kBlocks = kGroupRows / kWgmmaRows;
  using Accumulators = float[kBlocks][kColumns / 2];

  // Where in the tile the rows of this warp's warpgroup begin.
  static WS_DEVICE int group_row(int warp) { return kAlternating ? 0 : warp / 4 * kGroupRows; }
};

template <class T, class S>
constexpr auto dense_kernel() {
  using Mainloop = std::conditional_t<S::kShape.is_fp8, Fp8Mainloop<S>, SharedMainloop<T, S>>;
  return wgmma<Mainloop, StreamKScheduler<S>, StagedEpilogue<T, S>>;
}

template <int Index>
Status launch_wgmma_shape(const Plan& plan, const WgmmaParams<TensorMaps>& params, Stream stream) {
  using S = Shape<Index>;
  const LaunchShape shape{plan.blocks, S::kThreads, shared_bytes_of(plan.shared, S::kShape),
                          plan.schedule.paired ? 2 : plan.problem.tiling.cluster()};
  const auto kernel =
      plan.dtype == DType::kFloat16 ? dense_kernel<Half, S>() : dense_kernel<BFloat16, S>();
  return launch_kernel("matmul::wgmma", kernel,
                       plan.shared.b_is_settled ? shape.in_chain() : shape.starting_early(), stream,
                       params);
}

}  // namespace warpsmith::matmul
