// Streams the weights past up to 8 rows a block. Memory bandwidth bounds it, and what is left to
// lose is the pause between two kernels.
//
// Each SM has one block, with an equal slice of the weights' rows. Each warp reads its lines
// through a ring of its own, and the weights are the left operand of mma. A block takes half an
// SM, so the next kernel's block waits beside it with its ring already full: memory stays busy
// while this one finishes and that one normalises its input.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/projection/ending.cuh"
#include "kernels/projection/projection.h"
#include "kernels/projection/staged_input.cuh"
#include "kernels/projection/weight_reader.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::projection {

// Of each unit, lane l has eight weights from rows l / 4 and l / 4 + 8 of the tile, and the same
// eight elements of `input`, if it has a row there.
template <class T, int Bits, int RunUnits>
WS_DEVICE void add_step(float (&sums)[4], const char* stage, const T* input, bool has_row) {
  using Words = typename Codes<T, Bits>::Words;
  const int row = threadIdx.x % kWarpSize / 4;
  const int quarter = threadIdx.x % 4;
  const auto* groups = reinterpret_cast<const uint32_t*>(stage + kTileRows * kLineBytes) + row;
  constexpr int kRuns = WeightReader<Bits, RunUnits>::kRuns;
  // Many groups at once would spill.
#pragma unroll(kRuns > 2 ? kRuns / 2 : kRuns)
  for (int run = 0; run < kRuns; ++run) {
    const uint32_t upper_group = Bits < 16 ? groups[run * kTileRows] : 0;
    const uint32_t lower_group = Bits < 16 ? groups[run * kTileRows + kTilePairs] : 0;
    const Codes<T, Bits> upper(upper_group);
    const Codes<T, Bits> lower(lower_group);
    // Two chains of products hide each other's latency.
    float parts[2][4] = {};
#pragma unroll
    for (int unit = run * RunUnits; unit < (run + 1) * RunUnits; ++unit) {
      const char* line = stage + row * kLineBytes + quarter * sizeof(Words) +
                         swizzled(Bits, row, unit * Bits / 4) * kVectorBytes;
      const auto above = *reinterpret_cast<const Words*>(line);
      const auto below = *reinterpret_cast<const Words*>(line + kTilePairs * kLineBytes);
      const Pack<T> x = has_row ? load_pack<8>(input + unit * kUnitDepth + quarter * 8) : Pack<T>{};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        ptx::mma<T>(parts[i / 2],
                    {upper.pair(above, i), lower.pair(below, i), upper.pair(above, i + 1),
                     lower.pair(below, i + 1)},
                    x.words[i], x.words[i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = Bits < 16 ? scale_of(i < 2 ? upper_group : lower_group) : 1.0F;
      sums[i] = fmaf(parts[0][i] + parts[1][i], scale, sums[i]);
    }
  }
}

template <class T, int Bits, int RunUnits>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    streaming(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStageBytes = stage_bytes(Bits, RunUnits);
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const int splits = problem.splits;
  const int teams = warps / splits;
  const int slice = blockIdx.x % problem.slices;
  const int first_row = blockIdx.x / problem.slices * problem.block_rows;
  const int rows = smaller(problem.block_rows, problem.rows - first_row);
  const int first_pair = problem.first_pair(slice);
  const Share share{first_pair + warp / splits * kTilePairs, problem.first_pair(slice + 1),
                    teams * kTilePairs, warp % splits};

  char* const ring = dynamic_shared<char>() + warp * kStages * kStageBytes;
  T* const staged = reinterpret_cast<T*>(dynamic_shared<char>() + warps * kStages * kStageBytes);
  // [turn][warp][row of the input][pair]
  auto* const all_sums =
      reinterpret_cast<float2*>(staged + problem.block_rows * problem.staged_pitch());

  WeightReader<Bits, RunUnits> reader(problem, share);
  const auto fill_ring = [&] {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) reader.fetch(ring + stage * kStageBytes);
  };
  if (problem.weights_are_settled) {
    ptx::admit_next_grid();
    fill_ring();
  }
  WeightReader<Bits, RunUnits>(reader).prefetch(problem.prefetched_steps);
  if (problem.norm_weight != nullptr && threadIdx.x * kSectorBytes < problem.depth)
    ptx::prefetch_to_l2(static_cast<const T*>(problem.norm_weight) + threadIdx.x * kSectorBytes);

  // In each round a thread ends one pair for one row.
  const int own_row = threadIdx.x / kTilePairs % rows;
  const int own_tile = threadIdx.x / kTilePairs / rows;
  const float2* const own_sums =
      all_sums + (own_tile * splits * rows + own_row) * kTilePairs + lane % kTilePairs;
  const T* const input = staged + lane / 4 * problem.staged_pitch();
  ptx::await_previous_grid();
  if (!problem.weights_are_settled) fill_ring();

  int stage = 0;
  int pair = share.first_pair;
  for (int round = first_pair; round < share.end_pair; round += problem.turns * share.pair_stride) {
    const int own_pair = round + own_tile * kTilePairs + lane % kTilePairs;
    const bool ends = own_tile < problem.turns * teams && own_pair < share.end_pair;
    PairEnding<T> ending;
    if (ends) ending = PairEnding<T>(problem, own_pair, first_row + own_row);
    round == first_pair ? stage_input<T, Bits>(problem, first_row, rows, staged) : __syncthreads();

    for (int turn = 0; turn < problem.turns && pair < share.end_pair; ++turn) {
      float sums[4] = {};
#pragma unroll 1
      for (int step = share.first_step; step < problem.steps; step += splits) {
        ptx::wait_for_copy_groups<kStages - 1>();
        __syncwarp();
        add_step<T, Bits, RunUnits>(sums, ring + stage * kStageBytes,
                                    input + step * step_depth(Bits), lane / 4 < rows);
        __syncwarp();
        reader.fetch(ring + stage * kStageBytes);
        stage = stage + 1 < kStages ? stage + 1 : 0;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = lane % 4 * 2 + i;
        if (row < rows)
          all_sums[((turn * warps + warp) * rows + row) * kTilePairs + lane / 4] = {sums[i],
                                                                                    sums[i + 2]};
      }
      pair += share.pair_stride;
    }
    __syncthreads();
    if (!ends) continue;
    float2 total{};
#pragma unroll
    for (int split = 0; split < kMostWarps; ++split) {
      if (split < splits) total = SumOfPairs::merge(total, own_sums[split * rows * kTilePairs]);
    }
    ending.finish(problem, total);
  }
#endif
}

template <class T, int Bits>
auto streaming_for(int group_shift) {
  const int units = run_units(Bits, group_shift);
  return units == 1   ? streaming<T, Bits, 1>
         : units == 2 ? streaming<T, Bits, 2>
                      : streaming<T, Bits, 4>;
}

template <class T>
auto streaming_for(const Problem& problem) {
  if (problem.bits == 16) return streaming<T, 16, 2>;
  return problem.bits == 8 ? streaming_for<T, 8>(problem.group_shift)
                           : streaming_for<T, 4>(problem.group_shift);
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  const auto kernel = plan.dtype == DType::kFloat16 ? streaming_for<Half>(plan.problem)
                                                    : streaming_for<BFloat16>(plan.problem);
  const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
  return launch_kernel("projection::streaming", kernel, shape.starting_early(), stream,
                       plan.problem);
}

}  // namespace warpsmith::projection
