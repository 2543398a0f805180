// Streams the chosen experts' weights past a few tokens, as projection/streaming.cu does those of a
// dense layer. Memory bandwidth bounds it.
//
// The grid has blocks for each slot, and each has a slice of that slot's expert. Where several
// slots have one expert, the first takes the others along, and their blocks leave at once.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/experts/gate.cuh"
#include "kernels/experts/streaming.h"
#include "kernels/projection/step_weights.cuh"
#include "kernels/projection/weight_reader.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

using projection::kMostWarps;
using projection::kTilePairs;

// The slots that a block serves. Lane i has the i-th, and its expert.
struct ServedSlots {
  int count = 0;
  int slot;
  int expert;

  // `first` is a slot or, if the block adds up a token's slots, that token.
  WS_DEVICE ServedSlots(const StreamingProblem& problem, int first) : slot(first) {
    const Choices& choices = problem.choices;
    const int lane = threadIdx.x % kWarpSize;
    if (problem.sums_slots()) slot = first * choices.top_k + smaller(lane, choices.top_k - 1);
    expert = choices[slot];
    count = problem.sums_slots() ? choices.top_k : choices.is_here(expert);
    const int most = problem.matrix.block_rows;
    if (most == 1 || count == 0) return;
    int earlier = 0;
    for (int base = 0; base < choices.slots; base += kWarpSize) {
      const bool is_same = base + lane < choices.slots && choices[base + lane] == expert;
      earlier += __popc(__ballot_sync(0xffffffffU, is_same && base + lane < first));
      unsigned later = __ballot_sync(0xffffffffU, is_same && base + lane > first);
      for (; later != 0 && count < most; later &= later - 1, ++count) {
        if (lane == count) slot = base + __ffs(later) - 1;
      }
    }
    if (earlier % most != 0) count = 0;
  }

  WS_DEVICE int slot_of(int index) const { return __shfl_sync(0xffffffffU, slot, index); }
  WS_DEVICE int expert_of(int index) const { return __shfl_sync(0xffffffffU, expert, index); }
};

// With zeros to the end of the last step.
template <class T>
WS_DEVICE void stage_rows(const StreamingProblem& problem, const ServedSlots& served, T* staged) {
  const projection::Problem& matrix = problem.matrix;
  const int end = matrix.steps * projection::step_depth(matrix.bits);
#pragma unroll 1
  for (int row = 0; row < served.count; ++row) {
    const T* source =
        static_cast<const T*>(matrix.input) +
        problem.slots_a_row.divide_as<uint32_t>(served.slot_of(row)).quotient * matrix.input_pitch;
#pragma unroll 1
    for (int k = threadIdx.x * kVectorWidth<T>; k < end; k += blockDim.x * kVectorWidth<T>)
      ptx::copy_async_zero_filled(staged + row * matrix.staged_pitch + k, source + k,
                                  k < matrix.depth ? kVectorBytes : 0);
  }
  ptx::commit_copies();
}

// `sums` is [tile][warp that shares it][row][pair]. A thread finishes one pair for one row.
template <class T>
WS_DEVICE void finish_pairs(const StreamingProblem& problem, const ServedSlots& served, int owner,
                            float own_weight, int first_pair, int pairs, const float2* sums) {
  const projection::Problem& matrix = problem.matrix;
  const int rows = problem.sums_slots() ? 1 : served.count;
  const int terms = problem.sums_slots() ? served.count : 1;
  const int sharers = problem.sums_slots() ? kMostWarps : matrix.splits;
  const int count = static_cast<int>(round_up(pairs, kTilePairs)) * rows;
#pragma unroll 1
  for (int index = threadIdx.x; index / kWarpSize * kWarpSize < count; index += blockDim.x) {
    const int tile = index / kTilePairs / rows;
    const int row = index / kTilePairs - tile * rows;
    const int in_slice = tile * kTilePairs + index % kTilePairs;
    const int pair = first_pair + in_slice;
    const int target_row = problem.sums_slots() ? owner : served.slot_of(row);
    const int64_t offset =
        int64_t{target_row} * matrix.output_pitch + (problem.gated ? pair : 2 * pair);
    float results[2] = {};
    if (const T* residual = static_cast<const T*>(matrix.epilogue.residual);
        residual != nullptr && in_slice < pairs)
      widen(gather_pack<2>(residual + offset, 1), results);
#pragma unroll 1
    for (int term = 0; term < terms; ++term) {
      const int expert = served.expert_of(term);
      const float weight = __shfl_sync(0xffffffffU, own_weight, term);
      if (expert < 0) results[0] = results[1] = not_a_number();
      if (in_slice >= pairs || !problem.choices.is_here(expert)) continue;
      float2 total{};
      const float2* parts = sums +
                            ((tile * sharers + term * matrix.splits) * rows + row) * kTilePairs +
                            index % kTilePairs;
      for (int split = 0; split < matrix.splits; ++split)
        total = SumOfPairs::merge(total, parts[split * rows * kTilePairs]);
      if (const T* bias = static_cast<const T*>(matrix.weights[0].bias)) {
        total.x += to_float(bias[matrix.place(expert * problem.expert_pairs + pair, 0).row]);
        total.y += to_float(bias[matrix.place(expert * problem.expert_pairs + pair, 1).row]);
      }
      results[0] = fmaf(weight, total.x, results[0]);
      results[1] = fmaf(weight, total.y, results[1]);
    }
    if (in_slice >= pairs) continue;
    T* target = static_cast<T*>(matrix.output) + offset;
    if (!problem.gated) {
      scatter(target, results);
      continue;
    }
    float gated[] = {results[0]};
    apply_gate<T>(problem.gate, gated, {results[1]});
    scatter(target, gated);
  }
}

template <class T, class Format, int RunUnits>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    streaming(const __grid_constant__ StreamingProblem problem) {
  using Weights = projection::StepWeights<T, Format, RunUnits>;
  constexpr int kStages = projection::ring_stages(kCodeCapability);
  constexpr int kStageBytes = projection::stage_bytes(Format::kBits, RunUnits);
  const projection::Problem& matrix = problem.matrix;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  const auto [owner, slice] = matrix.slices.divide_as(blockIdx.x);
  char* const ring = ptx::pinned_shared(dynamic_shared<char>() + warp * kStages * kStageBytes);
  T* const staged =
      reinterpret_cast<T*>(dynamic_shared<char>() + kMostWarps * kStages * kStageBytes);
  auto* const sums = reinterpret_cast<float2*>(staged + problem.staged_rows * matrix.staged_pitch);

  // The second product starts only once the first has waited. So it can read the choices at once,
  // and fill its rings while the first still runs.
  if (problem.gated) ptx::await_previous_grid();
  const ServedSlots served(problem, owner);
  if (served.count == 0) return ptx::await_previous_grid();

  // The warps that share a tile are a team. Teams take the tiles in turn, or else a slot each.
  const bool by_slot = problem.sums_slots();
  const int team = warp >> (__ffs(matrix.splits) - 1);
  const int teams = by_slot ? 1 : kMostWarps >> (__ffs(matrix.splits) - 1);
  const int first_tile = by_slot ? 0 : team;
  const int expert = served.expert_of(by_slot ? team : 0);
  const bool has_expert = problem.choices.is_here(expert) && (!by_slot || team < served.count);
  const int first_pair = matrix.first_pair(slice);
  const int pairs = matrix.first_pair(slice + 1) - first_pair;
  const int base = (has_expert ? expert : 0) * problem.expert_pairs + first_pair;
  const projection::Share share{base + first_tile * kTilePairs, base + (has_expert ? pairs : 0),
                                teams * kTilePairs, warp & (matrix.splits - 1), 0};
  if (problem.gated) stage_rows(problem, served, staged);
  projection::WeightReader<Format::kBits, RunUnits> reader(matrix, share);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(ring + stage * kStageBytes);
  const float own_weight =
      by_slot ? load_as(problem.weights.dtype, problem.weights.data, served.slot) : 1;
  if (problem.gated) {
    ptx::wait_for_copy_groups<kStages>();
  } else {
    decltype(reader)(reader).prefetch(matrix.prefetched_steps);
    ptx::await_previous_grid();
    stage_rows(problem, served, staged);
    ptx::wait_for_copies();
  }
  __syncthreads();

  const int rows = by_slot ? 1 : served.count;
  const int sharers = by_slot ? kMostWarps : matrix.splits;
  const T* const input = ptx::pinned_shared(staged + (by_slot ? team * matrix.staged_pitch : 0) +
                                            Weights::first_element(matrix.staged_pitch, rows));
  const int lane_rows = rows - lane % 4 * 2;
  float2* target =
      sums + ((first_tile * sharers + (warp & (sharers - 1))) * rows + lane % 4 * 2) * kTilePairs +
      lane / 4;
  int stage = 0;
  for (int pair = share.first_pair; pair < share.end_pair; pair += share.pair_stride) {
    typename Weights::Sums parts = {};
#pragma unroll 1
    for (int step = share.first_step; step < matrix.steps; step += matrix.splits) {
      ptx::wait_for_copy_groups<kStages - 1>();
      __syncwarp();
      const Weights weights(ring + stage);
      __syncwarp();
      reader.fetch(ring + stage);
      weights.add_products(parts, input + step * projection::step_depth(Format::kBits),
                           matrix.staged_pitch, rows);
      stage = stage + kStageBytes < kStages * kStageBytes ? stage + kStageBytes : 0;
    }
    const Pack<float> own = Weights::of_lane(parts);
    if (lane_rows > 0) target[0] = {own[0], own[2]};
    if (lane_rows > 1) target[kTilePairs] = {own[1], own[3]};
    target += teams * sharers * rows * kTilePairs;
  }
  __syncthreads();
  finish_pairs<T>(problem, served, owner, own_weight, first_pair, pairs, sums);
}

template <class T>
auto streaming_for(const StreamingPlan& plan) {
  using projection::IntFormat;
  const projection::Problem& matrix = plan.problem.matrix;
  if (matrix.bits == 16) return streaming<T, projection::PlainFormat<T>, 2>;
  if (matrix.is_fp8) return streaming<T, projection::Fp8Format<T>, 4>;
  if (matrix.bits == 8) return streaming<T, IntFormat<T, 8>, 4>;
  return plan.run_units == 1 ? streaming<T, IntFormat<T, 4>, 1> : streaming<T, IntFormat<T, 4>, 4>;
}

Status launch(const StreamingPlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{plan.blocks, kMostWarps * kWarpSize, plan.shared_bytes};
  const auto kernel =
      plan.dtype == DType::kFloat16 ? streaming_for<Half>(plan) : streaming_for<BFloat16>(plan);
  return launch_kernel("experts::streaming", kernel, shape.in_chain(), stream, plan.problem);
}

}  // namespace warpsmith::experts
