// Streams the weights past up to 8 rows a block. Memory bandwidth bounds it, and what is left to
// lose is the pause between two kernels.
//
// Each SM has one block, with an equal slice of the weights' rows. Each warp reads its lines
// through a ring of its own, and the weights are the left operand of mma. A block takes half an
// SM, so the next kernel's block waits beside it with its ring already full: memory stays busy
// while this one finishes and that one normalises its input.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/projection/epilogue.cuh"
#include "kernels/projection/projection.h"
#include "kernels/projection/staged_input.cuh"
#include "kernels/projection/step_weights.cuh"
#include "kernels/projection/weight_reader.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::projection {

template <class T, class Format, int RunUnits>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    streaming(const __grid_constant__ Problem problem) {
  using Weights = StepWeights<T, Format, RunUnits>;
  constexpr int kBits = Format::kBits;
  constexpr bool kIsPlain = kBits >= 16;
  using OwnEpilogue = PairEpilogue<T, kIsPlain>;
  constexpr int kStages = ring_stages(kCodeCapability);
  constexpr int kStageBytes = stage_bytes(kBits, RunUnits);
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const int splits = problem.splits;
  const int teams = warps / splits;
  const Batches& batches = problem.batches;
  const uint32_t batch = kIsPlain ? problem.batch_blocks.divide_as(blockIdx.x).quotient : 0;
  const uint32_t block = blockIdx.x - batch * static_cast<uint32_t>(problem.batch_blocks.value());
  const int slice = block % problem.slices;
  const int first_row = block / problem.slices * problem.block_rows;
  const int first_output_row = batch * problem.rows + first_row;
  const int rows = smaller(problem.block_rows, problem.rows - first_row);
  const int first_pair = problem.first_pair(slice);
  const Share share{first_pair + warp / splits * kTilePairs, problem.first_pair(slice + 1),
                    teams * kTilePairs, warp % splits,
                    kIsPlain ? batches.offset(batches.weight_strides, batch) * (kBits / 8) : 0};

  char* const ring = dynamic_shared<char>() + warp * kStages * kStageBytes;
  T* const staged = reinterpret_cast<T*>(dynamic_shared<char>() + warps * kStages * kStageBytes);
  // [turn][warp][row of the input][pair]. Until the first sums, the norm's weight is here.
  auto* const all_sums = reinterpret_cast<float2*>(
      staged + problem.staged_rows(problem.block_rows) * problem.staged_pitch);

  WeightReader<kBits, RunUnits> reader(problem, share);
  const auto fill_ring = [&] {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) reader.fetch(ring + stage * kStageBytes);
  };
  const StagedInput<T, Format> staging(problem,
                                       kIsPlain ? batches.offset(batches.input_strides, batch) : 0,
                                       first_row, rows, staged, reinterpret_cast<T*>(all_sums));
  if (problem.weights_are_settled) {
    if (problem.admits_next) ptx::admit_next_grid();
    staging.fetch_gains();
    fill_ring();
  }
  // Without dependent launch nothing runs early, and the input must not queue behind the weights.
  constexpr bool kStartsEarly = kCodeCapability >= 90;
  const auto prefetch = [&] {
    WeightReader<kBits, RunUnits>(reader).prefetch(problem.prefetched_steps);
  };
  if (kStartsEarly) prefetch();

  // In each round a thread ends one pair for one row.
  const int own_row = threadIdx.x / kTilePairs % rows;
  const int own_tile = threadIdx.x / kTilePairs / rows;
  const float2* const own_sums =
      all_sums + (own_tile * splits * rows + own_row) * kTilePairs + lane % kTilePairs;
  const T* const input = staged + ptx::opaque(Weights::first_element(problem.staged_pitch, rows));
  const auto pair_of = [&](int round) { return round + own_tile * kTilePairs + lane % kTilePairs; };
  const auto epilogue_of = [&](int round) {
    const int own_pair = pair_of(round);
    const bool ends = own_tile < problem.turns * teams && own_pair < share.end_pair;
    return ends ? OwnEpilogue(problem, own_pair, first_output_row + own_row) : OwnEpilogue();
  };
  problem.admits_next ? ptx::await_previous_grid() : ptx::await_without_admitting();
  if (!problem.weights_are_settled) staging.fetch_gains();
  staging.fetch();
  if (!problem.weights_are_settled) fill_ring();
  OwnEpilogue epilogue = epilogue_of(first_pair);
  if (!kStartsEarly) prefetch();
  problem.weights_are_settled ? ptx::wait_for_copies() : ptx::wait_for_copy_groups<kStages>();
  staging.prepare();

  int stage = 0;
  int pair = share.first_pair;
  for (int round = first_pair; round < share.end_pair; round += problem.turns * share.pair_stride) {
    if (round > first_pair) epilogue = epilogue_of(round);
    __syncthreads();
    for (int turn = 0; turn < problem.turns && pair < share.end_pair; ++turn) {
      typename Weights::Sums parts = {};
#pragma unroll 1
      for (int step = share.first_step; step < problem.steps; step += splits) {
        ptx::wait_for_copy_groups<kStages - 1>();
        __syncwarp();
        const Weights weights(ring + stage * kStageBytes);
        __syncwarp();
        reader.fetch(ring + stage * kStageBytes);
        weights.add_products(parts, input + step * step_depth(kBits), problem.staged_pitch, rows);
        stage = stage + 1 < kStages ? stage + 1 : 0;
      }
      const auto& sums = Weights::of_lane(parts);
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
    if (epilogue.is_idle()) continue;
    float2 total{};
#pragma unroll
    for (int split = 0; split < kMostWarps; ++split) {
      if (split < splits) total = SumOfPairs::merge(total, own_sums[split * rows * kTilePairs]);
    }
    if (__builtin_expect(problem.carried != nullptr, 0)) {
      float2& carried = reinterpret_cast<float2*>(
          problem.carried)[int64_t{first_output_row + own_row} * problem.pairs + pair_of(round)];
      if (!problem.is_first_segment) total = SumOfPairs::merge(total, carried);
      carried = total;
      if (!problem.is_last_segment) continue;
    }
    epilogue.finish(problem, total);
  }
}

template <class T, int Bits>
auto streaming_for(int group_shift) {
  const int units = run_units(Bits, group_shift);
  if constexpr (Bits == 4) {
    if (units == 2) return streaming<T, IntFormat<T, Bits>, 2>;
  }
  return units == 1 ? streaming<T, IntFormat<T, Bits>, 1> : streaming<T, IntFormat<T, Bits>, 4>;
}

template <class T>
auto streaming_for(const Problem& problem) {
  if (problem.bits == 16) return streaming<T, PlainFormat<T>, 2>;
  if (problem.is_fp8) return streaming<T, Fp8Format<T>, 4>;
  return problem.bits == 8 ? streaming_for<T, 8>(problem.group_shift)
                           : streaming_for<T, 4>(problem.group_shift);
}

Status launch(const Plan& plan, void* workspace, Stream stream) {
  const auto kernel = plan.dtype == DType::kFloat32   ? streaming<float, PlainFormat<float>, 1>
                      : plan.dtype == DType::kFloat16 ? streaming_for<Half>(plan.problem)
                                                      : streaming_for<BFloat16>(plan.problem);
  const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
  for (int first = 0; plan.blocks > 0 && first < plan.problem.depth; first += plan.segment) {
    Problem problem = plan.problem;
    problem.keep_segment(first, plan.segment);
    if (plan.workspace_bytes > 0) problem.carried = static_cast<float*>(workspace);
    WS_RETURN_IF_FAILED(
        launch_kernel("projection::streaming", kernel, shape.in_chain(), stream, problem));
  }
  return {};
}

}  // namespace warpsmith::projection
