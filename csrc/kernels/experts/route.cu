// A warp routes one token. Each lane holds some of the experts' keys in registers, and the warp
// takes the largest top_k times. Lane j then has choice j, and works out its weight.
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/redux.cuh"
#include "kernels/experts/scores.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

// Takes the largest key `count` times. Lane j gets the expert of the j-th.
template <int Count>
WS_DEVICE int take_best(uint32_t (&keys)[Count], int count) {
  using Own = Scores<Count>;
  int own = 0;
#pragma unroll 1
  for (int choice = 0; choice < count; ++choice) {
    uint32_t best = 0;
    int place = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      place = keys[i] > best ? Own::expert(i) : place;
      best = larger(best, keys[i]);
    }
    const int winner = ~ptx::warp_max(best == ptx::warp_max(best) ? ~place : 0);
#pragma unroll
    for (int i = 0; i < Count; ++i) keys[i] = Own::expert(i) == winner ? 0 : keys[i];
    own = threadIdx.x % kWarpSize == choice ? winner : own;
  }
  return own;
}

// A bit for each of the best groups. A lane rates one group, from `merits` in shared memory.
WS_DEVICE uint32_t best_groups(const RouteArgs& args, const float* merits, int size) {
  const int lane = threadIdx.x % kWarpSize;
  float best = minus_infinity();
  float second = minus_infinity();
  for (int i = 0; lane < args.groups && i < size; ++i) {
    // Each lane begins elsewhere, and so in another bank.
    const float merit = merits[lane * size + (i + lane) % size];
    second = fmaxf(second, fminf(best, merit));
    best = Max::merge(best, merit);
  }
  const uint32_t key = key_of(args.bias.data != nullptr && size > 1 ? best + second : best);
  int better = 0;
  for (int group = 0; group < args.groups; ++group) {
    const uint32_t other = __shfl_sync(0xffffffffU, key, group);
    better += other > key || (other == key && group < lane);
  }
  return __ballot_sync(0xffffffffU, lane < args.groups && better < args.top_groups);
}

template <int Count>
WS_DEVICE int choose(const RouteArgs& args, const Scores<Count>& scores) {
  // Without a bias the logits decide, since their scores may round to equal ones.
  float merits[Count];
  uint32_t keys[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    merits[i] = scores.logits[i];
    if (args.bias.data != nullptr && scores.has(i))
      merits[i] = scores.of(merits[i]) + load_as(args.bias.dtype, args.bias.data, scores.expert(i));
    keys[i] = scores.has(i) ? key_of(merits[i]) : 0;
  }
  if (args.top_groups < args.groups) {
    __shared__ float of_warps[kSlotWarps][Count * kWarpSize];
    float* const shared = of_warps[threadIdx.x / kWarpSize];
#pragma unroll
    for (int i = 0; i < Count; ++i) shared[scores.expert(i)] = merits[i];
    __syncwarp();
    const int size = static_cast<int>(args.experts) / static_cast<int>(args.groups);
    const uint32_t allowed = best_groups(args, shared, size);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (scores.has(i) && (allowed >> scores.expert(i) / size & 1) == 0) keys[i] = 0;
    }
  }
  return take_best(keys, static_cast<int>(args.top_k));
}

template <int Count>
__global__ void __launch_bounds__(kSlotThreads) route(const __grid_constant__ RouteArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kSlotWarps + threadIdx.x / kWarpSize;
  const int64_t slot = token * args.top_k + lane;
  const bool has_choice = lane < args.top_k;
  const bool is_backward = args.of_logits != nullptr;
  ptx::await_previous_grid();
  if (token >= args.tokens) return;
  Scores<Count> scores(args, token);
  scores.sum_up();
  const int expert = !is_backward ? choose(args, scores)
                     : has_choice ? static_cast<int>(args.chosen[slot])
                                  : 0;
  const float logit = scores.logit_of(expert);
  const float score = has_choice ? scores.of(logit) : 0;
  const float factor = scores.factor(score);
  if (!is_backward) {
    if (!has_choice) return;
    args.chosen[slot] = expert;
    args.weights[slot] = score * factor * args.scale;
    return;
  }

  // Each gradient is that of a score's logarithm, and then of the logit.
  const float grad = has_choice ? args.weights[slot] * args.scale : 0;
  const float total = warp_reduce<Sum>(grad * score * factor);
  float own = score * factor * (args.normalizes ? grad - total : grad);
  if (args.is_sigmoid) own *= scores.of(-logit);
  float gradients[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i)
    gradients[i] = args.is_sigmoid || args.normalizes ? 0 : -total * scores.of(scores.logits[i]);
#pragma unroll 1
  for (int choice = 0; choice < args.top_k; ++choice) {
    const int chosen = __shfl_sync(0xffffffffU, expert, choice);
    const float gradient = __shfl_sync(0xffffffffU, own, choice);
#pragma unroll
    for (int i = 0; i < Count; ++i) gradients[i] += scores.expert(i) == chosen ? gradient : 0;
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (scores.has(i))
      store_as(args.logits.dtype, args.of_logits, token * args.experts + scores.expert(i),
               gradients[i]);
  }
}

Status launch(const RoutePlan& plan, void* /*workspace*/, Stream stream) {
  const int64_t count = ceil_div(plan.args.experts, kWarpSize);
  const auto kernel = count <= 4    ? route<4>
                      : count <= 12 ? route<12>
                                    : route<kMostExperts / kWarpSize>;
  const LaunchShape shape{plan.blocks, kSlotThreads};
  return launch_kernel("experts::route", kernel, shape.starting_early(), stream, plan.args);
}

}  // namespace warpsmith::experts
