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
  static WS_DEVICE State push_all(State state, const float (&x)[N], float largest) {
    if (largest > state.max) state = below(largest, state);
    const float max = state.max;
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

// The sum of the logits, and the largest of those before the target.
struct ForMetrics {
  using State = float2;
  static WS_DEVICE State identity() { return {0.0F, minus_infinity()}; }
  static WS_DEVICE State merge(State a, State b) { return {a.x + b.x, fmaxf(a.y, b.y)}; }
};

template <class T>
WS_DEVICE RowSummary summary_of(const T* row, int classes, int target, const LogitMap& map) {
  using Reducer = WithEntropy<MathFor<T>>;
  constexpr int N = kVectorWidth<T>;
  float chosen[] = {to_float(row[target])};
  map_logits(map, chosen);
  auto state = Reducer::identity();
  auto metrics = ForMetrics::identity();
  for_each_strip(row, classes, map, [&](int column, auto& x) {
    float largest = x[0];
    float total = x[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = fmaxf(largest, x[i]), total += x[i];
    state = Reducer::push_all(state, x, largest);
    float2 own{total, column < target ? largest : minus_infinity()};
    if (column + N > classes || (column < target && column + N > target)) {
      own = ForMetrics::identity();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        own = ForMetrics::merge(own, {column + i < classes ? x[i] : 0.0F,
                                      column + i < target ? x[i] : minus_infinity()});
      }
    }
    metrics = ForMetrics::merge(metrics, own);
  });
  state = block_reduce<Reducer>(state);
  metrics = block_reduce<ForMetrics>(metrics);
  const bool is_likeliest = chosen[0] >= state.max && chosen[0] > metrics.y;
  return {state.max,
          state.sum,
          state.distances / state.sum,
          chosen[0],
          metrics.x / static_cast<float>(classes),
          is_likeliest ? 1.0F : 0.0F};
}

template <class T>
__global__ void __launch_bounds__(kMostLogProbWarps* kWarpSize, 2)
    log_probs(const __grid_constant__ LogProbRows args, T* logits, int64_t pitch, int columns) {
  constexpr int N = kVectorWidth<T>;
  const LogitMap& map = args.logit_map;
  T* const row = logits + blockIdx.x * pitch;
  ptx::await_previous_grid();
  const Label<T> label(args.labels, blockIdx.x, args.classes);
  RowSummary summary{};
  if (args.log_probs == nullptr) {
    summary = args.summaries[blockIdx.x];
  } else {
    if (label.is_class()) summary = summary_of(row, columns, label.target, map);
    if (threadIdx.x == 0) {
      // A row with no class has its label's weight as every result: 0 or NaN.
      const float log_sum = logf(summary.sum);
      args.summaries[blockIdx.x] = summary;
      args.log_probs[blockIdx.x] =
          label.is_class() ? (summary.chosen - summary.max) - log_sum : label.weight;
      args.entropies[blockIdx.x] =
          label.is_class() ? log_sum + summary.mean_distance : label.weight;
    }
  }
  if (args.of_log_probs == nullptr) return;

  const T* const source =
      blockIdx.x < args.held_rows
          ? static_cast<const T*>(args.held) + blockIdx.x * args.classes + args.first_class
          : row;
  const float of_log_prob = args.of_log_probs[blockIdx.x];
  const float of_entropy = args.of_entropies == nullptr ? 0 : args.of_entropies[blockIdx.x];
  const float inverse_sum = 1 / summary.sum;
  const float inverse_cap = 1 / map.cap;
  const auto gradient = [&](float logit, float of_target) {
    // Computed again, a logit may round up, and so pass the maximum.
    const float distance = fmaxf(summary.max - logit, 0);
    const float probability = MathFor<T>::exp(-distance) * inverse_sum;
    const float factor =
        of_entropy * (fminf(distance, kFarthest) - summary.mean_distance) - of_log_prob;
    const float slope = slope_at(map, inverse_cap, logit);
    return label.is_class() ? fmaf(probability, factor, of_target) * slope : label.weight;
  };
  if (label.is_class() && of_entropy == 0 && map.cap == 0) {
    // The usual case has a third of the instructions, which would otherwise bound the kernel.
    const float factor = -of_log_prob * inverse_sum * map.scale;
    for_each_strip(source, columns, map, [&](int column, auto& x) {
#pragma unroll
      for (float& logit : x) logit = MathFor<T>::exp(fminf(logit - summary.max, 0)) * factor;
      store_strip(row + column, x, columns - column);
    });
  } else {
    for_each_strip(source, columns, map, [&](int column, auto& x) {
#pragma unroll
      for (float& logit : x) logit = gradient(logit, 0);
      store_strip(row + column, x, columns - column);
    });
  }
  // The thread that has just written there. With the kept logit, 1 - p of a sure target is right
  // however this one has rounded.
  const int target = label.target - static_cast<int>(args.first_class);
  if (target >= 0 && target < columns && target / N % blockDim.x == threadIdx.x)
    row[target] = from_float<T>(gradient(summary.chosen, of_log_prob));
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
