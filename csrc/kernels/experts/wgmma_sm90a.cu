// The Hopper GEMM as it is put together for groups: one block stays on each SM, and takes every
// gridDim-th job of all the groups.
#include "kernels/experts/jobs.cuh"
#include "kernels/experts/wgmma_epilogue.cuh"
#include "kernels/matmul/wgmma.cuh"

namespace warpsmith::experts {

struct GroupedShape {
  static constexpr int kGroups = kWgmmaShape.groups;
  static constexpr int kRows = kWgmmaShape.rows();
  static constexpr int kColumns = kWgmmaShape.columns;
  static constexpr int kBlocks = 1;
  static constexpr int kThreads = kWgmmaShape.threads();
  static constexpr int kBlocksAnSm = 1;
  static constexpr bool kAlternating = false;
  static constexpr bool kMovesRegisters = true;
  using Accumulators = float[kBlocks][kColumns / 2];

  static WS_DEVICE int group_row(int warp) { return warp / 4 * matmul::kWgmmaRows; }
};

template <bool IsGradient>
class GroupedScheduler {
 public:
  static WS_DEVICE void prepare(const WgmmaParams& /*params*/, uint64_t* /*inboxes*/) {}
  static WS_DEVICE int sharers(const WgmmaParams& params) { return params.problem.tiling.cluster; }

  WS_DEVICE GroupedScheduler(const WgmmaParams& params, uint64_t* /*inboxes*/)
      : jobs_(once_written(params.problem)), params_(params), patch_(ptx::cluster_index()) {}

  WS_DEVICE bool empty() { return !jobs_.seek(patch_); }
  WS_DEVICE GroupJob pop() {
    const GroupJob job = jobs_.job(patch_, rank());
    patch_ += gridDim.x >> (sharers(params_) - 1);
    return job;
  }
  WS_DEVICE int rank() const { return blockIdx.x & (sharers(params_) - 1); }
  WS_DEVICE int staging_of(int warp) const { return warp; }

  // No tile is split along K.
  template <class Sums>
  WS_DEVICE bool gather(const GroupJob& /*job*/, Sums& /*sums*/, char* /*staging*/,
                        int /*warp*/) const {
    return true;
  }

 private:
  // The kernel before this one may write the sizes.
  static WS_DEVICE const Problem& once_written(const Problem& problem) {
    ptx::await_previous_grid();
    return problem;
  }

  GroupedJobs<IsGradient> jobs_;
  const WgmmaParams& params_;
  int patch_;
};

template <class T, bool IsGradient>
constexpr auto kGroupedWgmma =
    matmul::wgmma<GroupedMainloop<T, GroupedShape, IsGradient>, GroupedScheduler<IsGradient>,
                  GroupedEpilogue<T, GroupedShape, IsGradient>>;

template <class T>
auto grouped_wgmma(const Plan& plan) {
  return plan.is_gradient ? kGroupedWgmma<T, true> : kGroupedWgmma<T, false>;
}

Status launch_wgmma(const Plan& plan, const WgmmaParams& params, Stream stream) {
  const LaunchShape shape{plan.blocks, kWgmmaShape.threads(),
                          matmul::shared_bytes_of(params.layout, kWgmmaShape),
                          plan.problem.tiling.cluster};
  const auto kernel =
      plan.dtype == DType::kFloat16 ? grouped_wgmma<Half>(plan) : grouped_wgmma<BFloat16>(plan);
  return launch_kernel("experts::wgmma", kernel, shape.starting_early(), stream, params);
}

}  // namespace warpsmith::experts
