// A block takes a row of logits, and memory bounds it. With p the softmax and H the entropy, the
// gradient of log p[t] is onehot(t) - p, and that of H is -p (log p + H).
#include "kernels/cross_entropy/log_probs.h"

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/strip.cuh"
#include "kernels/cross_entropy/programs.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::cross_entropy {

// Further below the maximum, a probability is 0. It must then multiply nothing infinite.
inline constexpr float kFarthest = 1e4F;

// Softmax's statistics, and the sum of exp(-d) d over the distances d from the maximum. None of its
// terms is negative, so nothing cancels.
template <class Math>
struct WithEntropy {
  struct State {
    float max;
    float sum;
    float distances;
  };
  static WS_DEVICE State identity() { return {kLowestFloat, 0.0F, 0.0F}; }
  static WS_DEVICE State below(float max, State state) {
    const float distance = max - state.max;
    const float decay = Math::exp(-distance);
    return {max, state.sum * decay,
            decay * fmaf(state.sum, fminf(distance, kFarthest), state.distances)};
  }
  static WS_DEVICE State merge(State a, State b) {
    const bool a_leads = a.max >= b.max;
    const State first = a_leads ? a : b;
    const State second = below(first.max, a_leads ? b : a);
    return {first.max, first.sum + second.sum, first.distances + second.distances};
  }
  template <int N>
  static WS_DEVICE State push_all(State state, const float (&x)[N]) {
    float max = state.max;
#pragma unroll
    for (const float logit : x) max = fmaxf(max, logit);
    state = below(max, state);
#pragma unroll
    for (const float logit : x) {
      const float term = Math::exp(logit - max);
      state.sum += term;
      state.distances = fmaf(term, fminf(max - logit, kFarthest), state.distances);
    }
    return state;
  }
};

// Calls visit(column, the mapped logits from there on) for a thread's share of the row. Past the
// end they are -inf. Two loads are in flight at a time.
template <class T, class Visit>
WS_DEVICE void for_each_strip(const T* row, int classes, const LogitMap& map, Visit visit) {
  constexpr int N = kVectorWidth<T>;
  const int stride = blockDim.x * N;
  int column = threadIdx.x * N;
  Pack<T> next = load_strip<N>(row + column, classes - column);
#pragma unroll 1
  for (; column < classes; column += stride) {
    const Pack<T> strip = next;
    next = load_strip<N>(row + column + stride, classes - column - stride);
    float x[N];
    widen(strip, x);
    if (map.scale != 1 || map.cap != 0) map_logits(map, x);
    if (classes - column < N) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = column + i < classes ? x[i] : minus_infinity();
    }
    visit(column, x);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostLogProbWarps* kWarpSize)
    log_probs(const __grid_constant__ LogProbRows args, T* logits, int64_t pitch, int classes) {
  using Math = MathFor<T>;
  using Reducer = WithEntropy<Math>;
  constexpr int N = kVectorWidth<T>;
  const LogitMap& map = args.logit_map;
  T* const row = logits + blockIdx.x * pitch;
  ptx::await_previous_grid();
  const Label<T> label(args.labels, blockIdx.x, classes);
  float chosen[] = {label.is_class() ? to_float(row[label.target]) : 0};
  map_logits(map, chosen);

  auto state = Reducer::identity();
  if (label.is_class())
    for_each_strip(row, classes, map, [&](int, auto& x) { state = Reducer::push_all(state, x); });
  state = block_reduce<Reducer>(state);
  const float log_sum = logf(state.sum);
  const float entropy = log_sum + state.distances / state.sum;
  // A row with no class has its label's weight as every result: 0 or NaN.
  if (threadIdx.x == 0 && args.log_probs != nullptr)
    args.log_probs[blockIdx.x] =
        label.is_class() ? (chosen[0] - state.max) - log_sum : label.weight;
  if (threadIdx.x == 0 && args.entropies != nullptr)
    args.entropies[blockIdx.x] = label.is_class() ? entropy : label.weight;
  if (args.of_log_probs == nullptr && args.of_entropies == nullptr) return;

  const float of_log_prob = args.of_log_probs == nullptr ? 0 : args.of_log_probs[blockIdx.x];
  const float of_entropy = args.of_entropies == nullptr ? 0 : args.of_entropies[blockIdx.x];
  const float inverse_sum = 1 / state.sum;
  const float mean_distance = state.distances * inverse_sum;
  const float inverse_cap = 1 / map.cap;
  for_each_strip(row, classes, map, [&](int column, auto& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float distance = state.max - x[i];
      const float probability = Math::exp(-distance) * inverse_sum;
      const float factor = of_entropy * (fminf(distance, kFarthest) - mean_distance) - of_log_prob;
      const float gradient =
          fmaf(probability, factor, column + i == label.target ? of_log_prob : 0);
      x[i] = label.is_class() ? gradient * slope_at(map, inverse_cap, x[i]) : label.weight;
    }
    store_strip(row + column, x, classes - column);
  });
}

Status launch(const LogProbPlan& plan, void* /*workspace*/, Stream stream) {
  const TensorView& logits = plan.args.logits;
  const LaunchShape shape{logits.sizes[0], plan.threads};
  return dispatch_floating(logits.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel("cross_entropy::log_probs", log_probs<T>, shape.starting_early(), stream,
                         static_cast<const LogProbRows&>(plan.args), static_cast<T*>(logits.data),
                         logits.strides[0], static_cast<int>(logits.sizes[1]));
  });
}

}  // namespace warpsmith::cross_entropy
