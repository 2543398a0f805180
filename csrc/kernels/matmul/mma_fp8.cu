// fp8 products through mma.sync, for Ada and Blackwell. Pairs of codes are loaded as 16-bit
// elements would be, so a stage of 128 bytes is a step of 128 of K.
//
// Each warp has 64 x 32 accumulators. As on Hopper (wgmma_fp8.cuh), a step's products start from
// zero, and are scaled as they are added to those.
#include "device/fragment_tile.cuh"
#include "kernels/matmul/fp8_scales.cuh"
#include "kernels/matmul/mma.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::matmul {

template <class T>
class Fp8MmaMainloop {
 public:
  using Operands = NoOperands;
  using Accumulators = float[4][4][4];
  static constexpr bool kIsSupported = kCodeCapability >= 89;
  static constexpr int kRows = kFp8Mma.rows;
  static constexpr int kThreads = kFp8Mma.threads();
  static constexpr int kBlocksAnSm = kFp8Mma.blocks_an_sm;
  static constexpr int kRingBytes = kFp8Mma.shared_bytes();

  WS_DEVICE Fp8MmaMainloop(const Problem& problem, NoOperands /*operands*/, const Job& job)
      : row_(threadIdx.x / kWarpSize / 4 * 64),
        column_(threadIdx.x / kWarpSize % 4 * kFp8Mma.warp_columns),
        loader_(problem, job) {}

  template <class Loading>
  WS_DEVICE void multiply(const Problem& problem, const Job& job, Accumulators& sums,
                          Loading while_loading) {
    constexpr int kStages = kFp8Mma.stages;
    const int lane = threadIdx.x % kWarpSize;
    auto* const ring = dynamic_shared<Stage<Tile, Tile>>();
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) loader_.fetch(ring[step]);
    while_loading();
    Scaling scales(problem, job, row_ + lane / 4);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      scales.begin_step(step + 1 < job.steps);
      ptx::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      loader_.fetch(ring[(step + kStages - 1) % kStages]);
      add_step(ring[step % kStages], scales, sums);
    }
    ptx::wait_for_copies();
    if (problem.scales.by_block) return;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float scale = *scale_of_column(problem, job, column_ / 64,
                                           column_ % 64 + j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 2][j / 2][i % 2 * 2 + j % 2] *= scale;
    }
  }

  template <class Target>
  WS_DEVICE void write(const Accumulators& sums, int first_row) const {
    write_warp_tile<Target>(sums, row_, column_, first_row);
  }

 private:
  using Tile = FragmentTile<T, 128, 64, false>;
  using Scaling = TileScales<4, 16>;

  WS_DEVICE void add_step(const Stage<Tile, Tile>& stage, const Scaling& scales,
                          Accumulators& sums) const {
    Accumulators products = {};
    // Hopper's mma.sync widens fp8 first, which leaves no registers for unrolling.
#pragma unroll(kCodeCapability == 90 ? 1 : 4)
    for (int k = 0; k < 64; k += 16) {
      uint32_t right[2][4];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        stage.b.template load</*Right=*/true>(right[j], column_, 16 * j, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t left[4];
        stage.a.load(left, row_, 16 * i, k);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          ptx::mma_fp8(products[i][j], left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
      }
    }
    const float of_b = scales.of_half(column_ / 64);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        float& sum = sums[i][j / 4][j % 4];
        sum = fmaf(products[i][j / 4][j % 4], scales.of_row(i, j / 2 % 2) * of_b, sum);
      }
    }
  }

  int row_;
  int column_;
  StageLoader<Tile, false, Tile, false, kThreads> loader_;
};

template <class T>
constexpr auto fp8_mma_kernel() {
  return mma<Fp8MmaMainloop<T>, SplitKScheduler, SharedEpilogue<T, kFp8Mma.rows>>;
}

Status launch_fp8_mma(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.blocks, kFp8Mma.threads(), kFp8Mma.shared_bytes()};
  const auto kernel =
      plan.dtype == DType::kFloat16 ? fp8_mma_kernel<Half>() : fp8_mma_kernel<BFloat16>();
  return launch_kernel("matmul::mma", kernel, shape.starting_early(), stream, plan.problem,
                       NoOperands());
}

}  // namespace warpsmith::matmul
