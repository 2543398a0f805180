// Streams the weights past up to 8 rows a block. Memory bandwidth bounds it, and what is left to
// lose is the pause between two kernels.
//
// Each SM has one block, with an equal slice of the weights' rows. Each warp reads its lines
// through a ring of its own, and the weights are the left operand of mma. A block takes half an
// SM, so the next kernel's block waits beside it with its ring already full: memory stays busy
// while this one finishes and that one normalises its input. From there to the first product, and
// after the last, few warps run and each instruction counts, so addresses are pinned beforehand.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/projection/epilogue.cuh"
#include "kernels/projection/projection.h"
#include "kernels/projection/staged_input.cuh"
#include "kernels/projection/step_weights.cuh"
#include "kernels/projection/weight_reader.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::projection {

WS_DEVICE float2 sum_of_splits(const float2* first, int pitch, int splits) {
  float2 parts[kMostWarps];
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) parts[i] = i < 2 || i < splits ? first[i * pitch] : float2{};
#pragma unroll
  for (int half = kMostWarps / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) parts[i] = SumOfPairs::merge(parts[i], parts[i + half]);
  }
  return parts[0];
}

// Adds the earlier segments' sums and hands the total on. Returns whether it is now whole.
WS_DEVICE bool carry(const Problem& problem, int row, int pair, float2& total) {
  float2& carried = reinterpret_cast<float2*>(problem.carried)[int64_t{row} * problem.pairs + pair];
  if (!problem.is_first_segment) total = SumOfPairs::merge(total, carried);
  carried = total;
  return problem.is_last_segment;
}

template <class T, class Format, int RunUnits, bool ShortRing = false>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    streaming(const __grid_constant__ Problem problem) {
  using Weights = StepWeights<T, Format, RunUnits>;
  constexpr int kBits = Format::kBits;
  constexpr bool kIsPlain = kBits >= 16;
  using OwnEpilogue = PairEpilogue<T, kIsPlain>;
  constexpr int kStages = ShortRing ? kShortRingStages : ring_stages(kCodeCapability);
  constexpr int kStageBytes = stage_bytes(kBits, RunUnits);
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const int splits = problem.splits;
  const int split_shift = __ffs(splits) - 1;
  const int teams = warps >> split_shift;
  const Batches& batches = problem.batches;
  const uint32_t batch = kIsPlain ? problem.batch_blocks.divide_as(blockIdx.x).quotient : 0;
  const uint32_t block = blockIdx.x - batch * static_cast<uint32_t>(problem.batch_blocks.value());
  const auto [pass, slice] = problem.slices.divide_as(block);
  const int first_row = pass * problem.block_rows;
  const int rows = smaller(problem.block_rows, problem.rows - first_row);
  const int first_pair = problem.first_pair(slice);
  const Share share{first_pair + (warp >> split_shift) * kTilePairs, problem.first_pair(slice + 1),
                    teams * kTilePairs, warp & (splits - 1),
                    kIsPlain ? batches.offset(batches.weight_strides, batch) * (kBits / 8) : 0};

  char* const ring = ptx::pinned_shared(dynamic_shared<char>() + warp * kStages * kStageBytes);
  T* const staged = reinterpret_cast<T*>(dynamic_shared<char>() + warps * kStages * kStageBytes);
  // [turn][warp][row of the input][pair]. Until the first sums, the norm's weight is here.
  auto* const all_sums = reinterpret_cast<float2*>(
      staged + problem.staged_rows(problem.block_rows) * problem.staged_pitch);

  WeightReader<kBits, RunUnits> reader(problem, share);
  const auto fill_ring = [&] {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) reader.fetch(ring + stage * kStageBytes);
  };
  const StagedInput<T, kBits> staging(
      problem, kIsPlain ? batches.offset(batches.input_strides, batch) : 0, first_row, rows,
      slice == 0, staged, reinterpret_cast<T*>(all_sums));
  int until_admitting = problem.admitting_step;
  if (problem.weights_are_settled) {
    if (until_admitting == 0) ptx::admit_next_grid();
    staging.fetch_gains();
    fill_ring();
  }
  // Without dependent launch nothing runs early, and the input must not queue behind the weights.
  constexpr bool kStartsEarly = kCodeCapability >= 90;
  const auto prefetch = [&] {
    WeightReader<kBits, RunUnits>(reader).prefetch(problem.prefetched_steps);
  };
  if (kStartsEarly) prefetch();

  // A lane has the sums of one pair for two rows. In each round a thread ends one pair for one row.
  const int warp_pitch = ptx::pinned(rows * kTilePairs);
  const int lane_rows = ptx::pinned(rows - lane % 4 * 2);
  float2* const lane_sums =
      ptx::pinned_shared(all_sums + warp * warp_pitch + lane % 4 * 2 * kTilePairs + lane / 4);
  const int own_tile = threadIdx.x / kTilePairs / rows;
  const int own_row = threadIdx.x / kTilePairs - own_tile * rows;
  const float2* const own_sums = ptx::pinned_shared(all_sums + own_tile * splits * warp_pitch +
                                                    own_row * kTilePairs + lane % kTilePairs);
  const int output_row = batch * problem.rows + first_row + own_row;
  const int own_pair =
      own_tile < problem.turns * teams ? own_tile * kTilePairs + lane % kTilePairs : problem.pairs;
  const auto epilogue_of = [&](int round) {
    const bool ends = round + own_pair < share.end_pair;
    return ends ? OwnEpilogue(problem, round + own_pair, output_row) : OwnEpilogue();
  };
  const T* const input =
      ptx::pinned_shared(staged + Weights::first_element(problem.staged_pitch, rows));

  ptx::await_without_admitting();
  staging.fetch();
  if (until_admitting == 0) ptx::admit_next_grid();
  if (!problem.weights_are_settled) {
    staging.fetch_gains();
    ptx::commit_copies();
    fill_ring();
  }
  OwnEpilogue epilogue = epilogue_of(first_pair);
  if (!kStartsEarly) prefetch();
  problem.weights_are_settled ? ptx::wait_for_copies() : ptx::wait_for_copy_groups<kStages>();
  staging.prepare();

  int stage = 0;
  int pair = share.first_pair;
  for (int round = first_pair;;) {
    __syncthreads();
    float2* target = lane_sums;
    for (int turn = 0; turn < problem.turns && pair < share.end_pair; ++turn) {
      typename Weights::Sums parts = {};
#pragma unroll 1
      for (int step = share.first_step; step < problem.steps; step += splits) {
        ptx::wait_for_copy_groups<kStages - 1>();
        __syncwarp();
        const Weights weights(ring + stage);
        __syncwarp();
        reader.fetch(ring + stage);
        weights.add_products(parts, input + step * step_depth(kBits), problem.staged_pitch, rows);
        stage = stage + kStageBytes < kStages * kStageBytes ? stage + kStageBytes : 0;
        if (kStartsEarly && --until_admitting == 0) ptx::admit_next_grid();
      }
      const Pack<float> sums = Weights::of_lane(parts);
      if (lane_rows > 0) target[0] = {sums[0], sums[2]};
      if (lane_rows > 1) target[kTilePairs] = {sums[1], sums[3]};
      target += warps * warp_pitch;
      pair += share.pair_stride;
    }
    // With the shortest runs, the loop has no registers to hold it meanwhile.
    if constexpr (kBits == 4 && RunUnits == 1) epilogue = epilogue_of(round);
    __syncthreads();
    if (!epilogue.is_idle()) {
      float2 total = sum_of_splits(own_sums, warp_pitch, splits);
      if (__builtin_expect(problem.carried == nullptr, 1) ||
          carry(problem, output_row, round + own_pair, total)) {
        epilogue.finish(problem, total);
      }
    }
    round += problem.turns * share.pair_stride;
    if (round >= share.end_pair) return;
    epilogue = epilogue_of(round);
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
auto streaming_for(const Plan& plan) {
  const Problem& problem = plan.problem;
  if (plan.has_short_ring) return streaming<T, PlainFormat<T>, 2, true>;
  if (problem.bits == 16) return streaming<T, PlainFormat<T>, 2>;
  if (problem.is_fp8) return streaming<T, Fp8Format<T>, 4>;
  return problem.bits == 8 ? streaming_for<T, 8>(problem.group_shift)
                           : streaming_for<T, 4>(problem.group_shift);
}

Status launch(const Plan& plan, void* workspace, Stream stream) {
  const auto kernel = plan.dtype == DType::kFloat32   ? streaming<float, PlainFormat<float>, 1>
                      : plan.dtype == DType::kFloat16 ? streaming_for<Half>(plan)
                                                      : streaming_for<BFloat16>(plan);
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
