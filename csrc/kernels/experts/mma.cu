// The portable GEMM as it is put together for groups. The main loops are those of dense products.
// The grid has a block for each job that there could be, and those that find none leave at once.
#include "kernels/experts/gate.cuh"
#include "kernels/experts/jobs.cuh"
#include "kernels/experts/mma_loader.cuh"
#include "kernels/experts/shapes.h"
#include "kernels/matmul/mma_mainloop.cuh"
#include "kernels/quantized/mma_mainloop.cuh"

namespace warpsmith::experts {

template <bool IsGradient>
struct BlockScheduler {
  using Problem = experts::Problem;
  static constexpr bool kMayBeIdle = true;

  static WS_DEVICE GroupJob job(const Problem& problem) {
    ptx::await_previous_grid();
    GroupedJobs<IsGradient> jobs(problem);
    return jobs.seek(blockIdx.x) ? jobs.job(blockIdx.x) : GroupJob{};
  }
};

// The sums in shared memory, and the epilogue that reads them.
template <int Rows, bool IsGradient>
struct GroupTile : matmul::AccumulatorTile<Rows, 128> {
  template <class T>
  static WS_DEVICE void prefetch(const Problem& /*problem*/, const GroupJob& /*job*/) {}

  // A thread takes two strips of a row: gates and their ups, or else neighbours.
  template <class T, int Width>
  static WS_DEVICE void finish(const Problem& problem, const GroupJob& job, int first_row) {
    constexpr int kStrips = 64 / Width;
    const int strip = threadIdx.x % kStrips * Width;
    const int in_tile[] = {problem.is_split() ? strip : 2 * strip,
                           problem.is_split() ? strip + 64 : 2 * strip + Width};
    const int columns[] = {problem.column_of(job, in_tile[0]), problem.column_of(job, in_tile[1])};
    const int rows = smaller((IsGradient ? problem.m - job.row : job.count) - first_row, Rows);
    const int64_t top =
        first_row + (IsGradient ? int64_t{job.batch} * problem.m + job.row : job.first);
    const bool is_rest = !IsGradient && job.batch >= problem.groups;
    const T* bias = IsGradient || is_rest ? nullptr : static_cast<const T*>(problem.bias);
    T* const ungated = static_cast<T*>(problem.gated ? problem.kept : problem.output);
    __syncthreads();
    if (columns[0] >= problem.columns()) return;
#pragma unroll 1
    for (int row = threadIdx.x / kStrips; row < rows; row += blockDim.x / kStrips) {
      float sums[2][Width];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        widen(load_pack<Width>(&GroupTile::at(row, in_tile[i])), sums[i]);
        if (columns[i] >= problem.n) continue;
        float addends[Width] = {};
        if (bias != nullptr)
          widen(load_pack<Width>(bias + int64_t{job.batch} * problem.n + columns[i]), addends);
#pragma unroll
        for (int j = 0; j < Width; ++j)
          sums[i][j] = !is_rest                  ? sums[i][j] + addends[j]
                       : problem.is_spoiled(job) ? not_a_number()
                                                 : 0;
        if (ungated != nullptr)
          store_pack(ungated + (top + row) * problem.n + columns[i], narrow<T>(sums[i]));
      }
      if (IsGradient || !problem.gated) continue;
      if (problem.gate.interleaved) separate(sums[0], sums[1]);
      apply_gate<T>(problem.gate, sums[0], sums[1]);
      store_pack(static_cast<T*>(problem.output) + (top + row) * (problem.n / 2) +
                     (columns[0] >> int{problem.gate.interleaved}),
                 narrow<T>(sums[0]));
    }
  }
};

template <class T, int Rows, bool IsGradient = false>
using TileEpilogue = matmul::SharedEpilogue<T, Rows, GroupTile<Rows, IsGradient>>;

template <class T, bool IsGradient>
struct PlainEpilogue : TileEpilogue<T, matmul::kMmaEpilogueRows, IsGradient> {};

template <class T, bool IsGradient, bool TransposedB,
          template <class, bool, class, bool, int> class Loader>
constexpr auto plain_mma() {
  return matmul::mma<matmul::MmaMainloop<T, IsGradient, TransposedB, Loader>,
                     BlockScheduler<IsGradient>, PlainEpilogue<T, IsGradient>>;
}

template <class T>
auto plain_mma(const Plan& plan) {
  if (plan.is_gradient) return plain_mma<T, true, true, GradientLoader>();
  return plan.problem.weight_strides[2] == 1 ? plain_mma<T, false, false, ProductLoader>()
                                             : plain_mma<T, false, true, ProductLoader>();
}

template <class T, int Tokens, bool Transposed>
constexpr auto quantized_mma() {
  using Input = RowCopier<T, Tokens, quantized::kChunkDepth, false, quantized::kMmaThreads>;
  return matmul::mma<quantized::MmaMainloop<T, Tokens, Transposed, Input>, BlockScheduler<false>,
                     TileEpilogue<T, smaller(Tokens, 64)>>;
}

template <class T>
auto quantized_mma(const Plan& plan) {
  if (plan.weights.transposed) return quantized_mma<T, quantized::kMmaManyTokens, true>();
  return plan.problem.tiling.tile_rows == quantized::kMmaFewTokens
             ? quantized_mma<T, quantized::kMmaFewTokens, false>()
             : quantized_mma<T, quantized::kMmaManyTokens, false>();
}

Status launch_mma(const Plan& plan, Stream stream) {
  const bool is_half = plan.dtype == DType::kFloat16;
  if (plan.is_quantized()) {
    const int tokens = plan.problem.tiling.tile_rows;
    const LaunchShape shape{plan.blocks, quantized::kMmaThreads,
                            quantized::mma_stages(tokens, plan.capability) *
                                quantized::mma_stage_bytes(tokens, plan.weights.bits)};
    return launch_kernel("experts::mma",
                         is_half ? quantized_mma<Half>(plan) : quantized_mma<BFloat16>(plan),
                         shape.starting_early(), stream, plan.problem, plan.weights);
  }
  const matmul::MmaShape built = matmul::mma_shape(plan.capability);
  const LaunchShape shape{plan.blocks, built.threads(), built.shared_bytes()};
  return launch_kernel("experts::mma", is_half ? plain_mma<Half>(plan) : plain_mma<BFloat16>(plan),
                       shape.starting_early(), stream, plan.problem, matmul::NoOperands());
}

}  // namespace warpsmith::experts
