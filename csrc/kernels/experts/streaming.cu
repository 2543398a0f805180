// Streams the chosen experts' weights past a few tokens, as projection/streaming.cu does those of a
// dense layer. Memory bandwidth bounds it.
//
// The grid has blocks for each slot, and each has a slice of that slot's expert. Where several
// slots have one expert, the first takes the others along, and their blocks leave at once.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/experts/gate.cuh"
#include "kernels/experts/served_slots.cuh"
#include "kernels/projection/step_weights.cuh"
#include "kernels/projection/weight_reader.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

using projection::kMostWarps;
using projection::kTilePairs;

// A thread's share in copying the served slots' inputs. Each row has an equal number of warps.
template <class T>
class RowStager {
 public:
  WS_DEVICE RowStager(const StreamingProblem& problem, const ServedSlots& served, T* staged)
      : matrix_(problem.matrix) {
    const int shift = __clz(served.count - 1) - __clz(kMostWarps * kWarpSize - 1);
    const int row = threadIdx.x >> shift;
    stride_ = kVectorWidth<T> << shift;
    first_ =
        ptx::pinned(row < served.count ? threadIdx.x * kVectorWidth<T> & (stride_ - 1) : INT32_MAX);
    source_ =
        static_cast<const T*>(matrix_.input) +
        problem.slots_a_row.divide_as<uint32_t>(served.slot(row)).quotient * matrix_.input_pitch;
    target_ = ptx::pinned_shared(staged + row * matrix_.staged_pitch);
  }

  // With zeros to the end of the last step.
  WS_DEVICE void copy(int step_depth) const {
#pragma unroll 1
    for (int k = first_; k < matrix_.steps * step_depth; k += stride_)
      ptx::copy_async_zero_filled(target_ + k, source_ + k, k < matrix_.depth ? kVectorBytes : 0);
    ptx::commit_copies();
  }

 private:
  const projection::Problem& matrix_;
  const T* source_;
  T* target_;
  int first_;
  int stride_;
};

template <class T>
WS_DEVICE float2 bias_of(const StreamingProblem& problem, int expert, int pair) {
  const projection::Problem& matrix = problem.matrix;
  const T* bias = static_cast<const T*>(matrix.weights[0].bias);
  if (bias == nullptr) return {};
  pair += expert * problem.expert_pairs;
  return {to_float(bias[matrix.place(pair, 0).row]), to_float(bias[matrix.place(pair, 1).row])};
}

// `sums` is [tile][warp that shares it][row][pair].
WS_DEVICE float2 total_of(const float2* sums, int sharers, int rows, int row, int in_slice) {
  sums += (in_slice / kTilePairs * sharers * rows + row) * kTilePairs + in_slice % kTilePairs;
  float2 total{};
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i)
    total = SumOfPairs::merge(total, i < sharers ? sums[i * rows * kTilePairs] : float2{});
  return total;
}

// What is added to one pair of a token's sum: the residual, the biases, and NaN for a bad expert.
template <class T>
WS_DEVICE float2 addends_of(const StreamingProblem& problem, const ServedSlots& served,
                            int64_t token, int pair) {
  float2 total{};
  if (const T* residual = static_cast<const T*>(problem.matrix.epilogue.residual)) {
    residual += token * problem.matrix.output_pitch + 2 * pair;
    total = {to_float(residual[0]), to_float(residual[1])};
  }
#pragma unroll 1
  for (int index = 0; index < served.count; ++index) {
    const int expert = served.expert(index);
    const float weight = served.weight(index);
    if (expert < 0) total = {not_a_number(), not_a_number()};
    if (!problem.choices.is_here(expert)) continue;
    const float2 bias = bias_of<T>(problem, expert, pair);
    total = {fmaf(weight, bias.x, total.x), fmaf(weight, bias.y, total.y)};
  }
  return total;
}

// A warp finishes one row at a time, or else 32 pairs of the only one.
template <class T>
WS_DEVICE void finish_rows(const StreamingProblem& problem, const ServedSlots& served,
                           int first_pair, int pairs, const float2* sums) {
  const projection::Problem& matrix = problem.matrix;
  const bool is_alone = served.count == 1;
  const int row = is_alone ? 0 : threadIdx.x / kWarpSize;
  const int expert = served.expert(0);
  T* const output =
      static_cast<T*>(matrix.output) + int64_t{served.slot(row)} * matrix.output_pitch;
#pragma unroll 1
  for (int own = is_alone ? threadIdx.x : threadIdx.x % kWarpSize;
       row < served.count && own < pairs; own += is_alone ? blockDim.x : kWarpSize) {
    const int pair = first_pair + own;
    const float2 total = SumOfPairs::merge(bias_of<T>(problem, expert, pair),
                                           total_of(sums, matrix.splits, served.count, row, own));
    if (problem.gated) {
      float gated[] = {total.x};
      apply_gate<T>(problem.gate, gated, {total.y});
      scatter(output + pair, gated);
    } else {
      scatter(output + 2 * pair, {total.x, total.y});
    }
  }
}

// With the shortest runs, a step has so many scales that half an SM's registers would not do.
template <class T, class Format, int RunUnits>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, RunUnits == 1 ? 1 : 2)
    streaming(const __grid_constant__ StreamingProblem problem) {
  using Weights = projection::StepWeights<T, Format, RunUnits>;
  constexpr int kStages = ring_stages(kCodeCapability);
  constexpr int kStageBytes = projection::stage_bytes(Format::kBits, RunUnits);
  constexpr int kStepDepth = projection::step_depth(Format::kBits);
  const projection::Problem& matrix = problem.matrix;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
  const auto [owner, slice] = matrix.slices.divide_as(blockIdx.x);
  char* const ring = ptx::pinned_shared(dynamic_shared<char>() + warp * kStages * kStageBytes);
  T* const staged =
      reinterpret_cast<T*>(dynamic_shared<char>() + kMostWarps * kStages * kStageBytes);
  auto* const sums = reinterpret_cast<float2*>(staged + problem.staged_rows * matrix.staged_pitch);

  // The warps that share a tile are a team. Teams take the tiles in turn, or else a slot each.
  const bool by_slot = problem.sums_slots();
  const int team = warp >> (__ffs(matrix.splits) - 1);
  const int teams = by_slot ? 1 : kMostWarps >> (__ffs(matrix.splits) - 1);
  const int first_tile = by_slot ? 0 : team;
  const int first_pair = matrix.first_pair(slice);
  const int pairs = matrix.first_pair(slice + 1) - first_pair;
  // Memory is idle from the wait to the first fetch. So the reader aims at expert 0 beforehand.
  const projection::Share share{first_pair + first_tile * kTilePairs, first_pair + pairs,
                                teams * kTilePairs, warp & (matrix.splits - 1), 0};
  projection::WeightReader<Format::kBits, RunUnits> reader(matrix, share);

  // The second product starts only once the first has waited. So it can read the choices at once,
  // and fill its rings while the first still runs.
  if (problem.gated) ptx::await_previous_grid();
  const ServedSlots served(problem, owner);
  if (served.count == 0) return ptx::await_previous_grid();
  const int expert = served.expert(by_slot ? team : 0);
  const bool has_expert = problem.choices.is_here(expert) && (!by_slot || team < served.count);
  const RowStager<T> stager(problem, served, staged);
  if (problem.gated) stager.copy(kStepDepth);
  has_expert ? reader.skip_pairs(expert * problem.expert_pairs) : reader.stop();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(ring + stage * kStageBytes);
  // They wait in shared memory, since the loop needs the registers.
  float2* const addends = sums + kMostSums * kTilePairs;
  if (by_slot) {
    const int own = smaller<int>(threadIdx.x, pairs - 1);
    const float2 added = addends_of<T>(problem, served, owner, first_pair + own);
    if (threadIdx.x < pairs) addends[own] = added;
  }
  if (problem.gated) {
    ptx::wait_for_copy_groups<kStages>();
  } else {
    ptx::await_previous_grid();
    stager.copy(kStepDepth);
    decltype(reader)(reader).prefetch(matrix.prefetched_steps);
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
  const float weight = has_expert ? served.weight(team) : 0;
  for (int pair = share.first_pair; pair < share.end_pair; pair += share.pair_stride) {
    typename Weights::Sums parts = {};
#pragma unroll 1
    for (int step = share.first_step; has_expert && step < matrix.steps; step += matrix.splits) {
      ptx::wait_for_copy_groups<kStages - 1>();
      __syncwarp();
      const Weights weights(ring + stage);
      __syncwarp();
      reader.fetch(ring + stage);
      weights.add_products(parts, input + step * kStepDepth, matrix.staged_pitch, rows);
      stage = stage + kStageBytes < kStages * kStageBytes ? stage + kStageBytes : 0;
    }
    const Pack<float> own = Weights::of_lane(parts);
    if (lane_rows > 0) target[0] = {weight * own[0], weight * own[2]};
    if (lane_rows > 1) target[kTilePairs] = {own[1], own[3]};
    target += teams * sharers * rows * kTilePairs;
  }
  __syncthreads();
  if (!by_slot) return finish_rows<T>(problem, served, first_pair, pairs, sums);
  if (threadIdx.x >= pairs) return;
  const float2 total =
      SumOfPairs::merge(addends[threadIdx.x], total_of(sums, kMostWarps, 1, 0, threadIdx.x));
  scatter(static_cast<T*>(matrix.output) + int64_t{owner} * matrix.output_pitch +
              2 * (first_pair + threadIdx.x),
          {total.x, total.y});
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
