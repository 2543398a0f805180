// The loss's arithmetic, for the kernels of kernels/rows.
//
// With p the softmax, t the target, w the classes' weights and s the smoothing, a row's loss is
//   (1 - s) w[t] (-log p[t])  +  s / classes * sum over c of w[c] (-log p[c])
#pragma once

#include "device/reducers.cuh"
#include "kernels/cross_entropy/label.cuh"
#include "kernels/rows/held.cuh"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::cross_entropy {

// Softmax's statistics, and smoothing's: the weights, and the weighted distances from the maximum.
// A sum of the logits themselves would cancel.
template <class Math>
struct WithDistances {
  using Plain = MaxAndExpSum<Math>;
  struct State {
    float max;
    float sum;
    float weights;
    float distances;
  };
  static WS_DEVICE State identity() { return {kLowestFloat, 0.0F, 0.0F, 0.0F}; }
  static WS_DEVICE float distances_from(float max, State state) {
    return state.weights == 0 ? state.distances
                              : fmaf(state.weights, max - state.max, state.distances);
  }
  static WS_DEVICE State merge(State a, State b) {
    const auto [max, sum] = Plain::merge({a.max, a.sum}, {b.max, b.sum});
    return {max, sum, a.weights + b.weights, distances_from(max, a) + distances_from(max, b)};
  }
  template <int N>
  static WS_DEVICE State push_all(State state, const float (&x)[N], const float (&weights)[N]) {
    const auto [max, sum] = Plain::push_all({state.max, state.sum}, x);
    float weight = 0.0F;
    float distances = 0.0F;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weight += weights[i];
      distances = fmaf(weights[i], max - x[i], distances);
    }
    return {max, sum, state.weights + weight, distances_from(max, state) + distances};
  }
};

template <int N>
WS_DEVICE void map_logits(const LogitMap& map, float (&x)[N]) {
  const float inner = map.cap == 0 ? map.scale : map.scale / map.cap;
#pragma unroll
  for (float& logit : x) logit = map.cap == 0 ? logit * inner : map.cap * tanhf(logit * inner);
}

// The map's derivative, from its result.
WS_DEVICE float slope_at(const LogitMap& map, float inverse_cap, float mapped) {
  const float tanh = map.cap == 0 ? 0.0F : mapped * inverse_cap;
  return map.scale * fmaf(-tanh, tanh, 1.0F);
}

// Programs that apply the LogitMap are instances of their own, so that the others pay nothing.
template <class T>
struct LabelledRow : rows::ProgramOf<Problem, T, 1> {
  using Math = MathFor<T>;

  const Problem& problem;
  int64_t row;
  Label<T> label;

  WS_DEVICE LabelledRow(const Problem& problem, int64_t row)
      : problem(problem), row(row), label(problem.labels, row, problem.width) {}

  static WS_DEVICE float padding() { return minus_infinity(); }

  // Single elements go together, since each push rescales the sum.
  template <class State, class Held, int N>
  static WS_DEVICE State push_logits(State state, const Held& held, const rows::Places<N>& places) {
    if constexpr (N == 1) {
      float x[1][sizeof(held) / sizeof(T)];
      held.widen_all(x);
      return MaxAndExpSum<Math>::push_all(state, x[0]);
    } else {
      held.each(places, [&](auto& x, int) { state = MaxAndExpSum<Math>::push_all(state, x[0]); });
      return state;
    }
  }

  WS_DEVICE float plain_loss(LogSum log_sum, float logit) const {
    return label.weight * ((log_sum.max - logit) + log_sum.rest);
  }
  // A row with no class has its label's weight as its loss: 0 or NaN.
  WS_DEVICE void store_loss(float loss) const {
    store_as(problem.losses.dtype, problem.losses.data, row,
             label.is_class() ? loss : label.weight);
  }
};

template <class T, bool Smooth, bool Mapped = false>
struct Loss : LabelledRow<T> {
  using Math = MathFor<T>;
  using Reducer = std::conditional_t<Smooth, WithDistances<Math>, MaxAndExpSum<Math>>;
  using State = typename Reducer::State;
  using LabelledRow<T>::LabelledRow;
  using LabelledRow<T>::problem;
  static constexpr bool kMaps = false;
  static_assert(Smooth || !Mapped);

  template <int Count, int N>
  WS_DEVICE State push(State state, const rows::Held<Loss, Count, N>& held,
                       const rows::Places<N>& places) const {
    if constexpr (Smooth) {
      held.each(places, [&](auto& x, int position) {
        float weights[N];
        rows::read_or<T>(1.0F, problem.labels.weights, position, weights);
        if constexpr (Mapped) map_logits(problem.logit_map, x[0]);
        state = Reducer::push_all(state, x[0], weights);
      });
      return state;
    } else {
      return this->push_logits(state, held, places);
    }
  }

  WS_DEVICE void record(State state) const {
    const rows::Source& logits = problem.inputs[0];
    const int64_t at = logits.row_start(this->row) + this->label.target * logits.step;
    float logit[1] = {this->label.is_class() ? to_float(static_cast<const T*>(logits.data)[at])
                                             : 0.0F};
    if constexpr (Mapped) map_logits(problem.logit_map, logit);
    const LogSum log_sum{state.max, logf(state.sum)};
    float loss = this->plain_loss(log_sum, logit[0]);
    if constexpr (Smooth) {
      const float smoothing = problem.labels.smoothing;
      const float of_all = fmaf(state.weights, log_sum.rest, state.distances);
      if (!Mapped || smoothing > 0)
        loss = (1 - smoothing) * loss + smoothing / static_cast<float>(problem.width) * of_all;
    }
    this->store_loss(loss);
    if (problem.log_sums != nullptr) problem.log_sums[this->row] = log_sum;
  }
};

// The gradient is  of_softmax p[c] - of_weight w[c] - of_target [c is t].
template <class T>
struct GradientMap {
  const Labels& labels;
  int target;
  float of_target;
  float of_weight;
  float of_softmax;

  WS_DEVICE explicit GradientMap(const LabelledRow<T>& of)
      : labels(of.problem.labels), target(of.label.target) {
    const PerRow& upstream = of.problem.upstream;
    const Totals totals = *of.problem.totals;
    const float given = upstream.data == nullptr
                            ? 1.0F
                            : load_as(upstream.dtype, upstream.data, of.row * upstream.step);
    const float scale = of.label.is_ignored ? 0.0F : given / totals.divisor;
    of_target = scale * (1 - labels.smoothing) * of.label.weight;
    of_weight = labels.smoothing > 0
                    ? scale * labels.smoothing / static_cast<float>(of.problem.width)
                    : 0.0F;
    of_softmax = fmaf(of_weight, totals.class_weights, of_target);
  }

  template <bool MaySmooth, int N>
  WS_DEVICE void apply(LogSum log_sum, float (&x)[N], int position) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // The maximum goes first and alone: beside a large one, the rest would be rounded away.
      const float below = x[i] - log_sum.max;
      x[i] = of_softmax * (MathFor<T>::kFull
                               ? expf(below - log_sum.rest)
                               : ptx::exp2_approx(fmaf(below, kLog2E, -kLog2E * log_sum.rest)));
    }
    if (MaySmooth && labels.smoothing > 0) {
      float weights[N];
      rows::read_or<T>(1.0F, labels.weights, position, weights);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = fmaf(-of_weight, weights[i], x[i]);
    }
    if (holds_target<N>(position)) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] -= position + i == target ? of_target : 0.0F;
    }
  }

  // The same for logits that have been through the map.
  template <bool MaySmooth, int N>
  WS_DEVICE void apply_through(const LogitMap& map, LogSum log_sum, float (&x)[N],
                               int position) const {
    const float inverse_cap = 1 / map.cap;
    float slopes[N];
#pragma unroll
    for (int i = 0; i < N; ++i) slopes[i] = slope_at(map, inverse_cap, x[i]);
    apply<MaySmooth>(log_sum, x, position);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] *= slopes[i];
  }

  template <int N>
  WS_DEVICE bool holds_target(int position) const {
    return static_cast<uint32_t>(target - position) < N;
  }
};

template <class T, bool Mapped>
struct Gradient : LabelledRow<T> {
  using Reducer = Sum;
  static constexpr bool kReduces = false;

  LogSum log_sum;

  WS_DEVICE Gradient(const Problem& problem, int64_t row)
      : LabelledRow<T>(problem, row), log_sum(problem.log_sums[row]) {}

  WS_DEVICE auto map(float) const {
    return [gradient = GradientMap<T>(*this), log_sum = log_sum, map = this->problem.logit_map](
               auto& x, int position) {
      if constexpr (Mapped) {
        map_logits(map, x[0]);
        gradient.template apply_through</*MaySmooth=*/true>(map, log_sum, x[0], position);
      } else {
        gradient.template apply</*MaySmooth=*/true>(log_sum, x[0], position);
      }
    };
  }
};

// The gradient may overwrite the logits, so the thread that holds the target's stores the loss.
template <class T, bool Mapped>
struct Both : LabelledRow<T> {
  using Reducer = MaxAndExpSum<MathFor<T>>;
  using State = typename Reducer::State;

  GradientMap<T> gradient;

  WS_DEVICE Both(const Problem& problem, int64_t row)
      : LabelledRow<T>(problem, row), gradient(*this) {}

  template <int Count, int N>
  WS_DEVICE State push(State state, const rows::Held<Both, Count, N>& held,
                       const rows::Places<N>& places) const {
    if constexpr (Mapped) {
      // Pack by pack, since a cap would make the padding count.
      held.each(places, [&](auto& x, int) {
        map_logits(this->problem.logit_map, x[0]);
        state = Reducer::push_all(state, x[0]);
      });
      return state;
    } else {
      return this->push_logits(state, held, places);
    }
  }

  WS_DEVICE void record(State) const {
    if (!this->label.is_class()) this->store_loss(0.0F);
  }

  template <int N>
  WS_DEVICE void map_pack(LogSum log_sum, float (&x)[N], int position) const {
    if constexpr (Mapped) map_logits(this->problem.logit_map, x);
    if (gradient.template holds_target<N>(position)) {
      float logit = x[0];
#pragma unroll
      for (int i = 1; i < N; ++i) logit = position + i == gradient.target ? x[i] : logit;
      this->store_loss(this->plain_loss(log_sum, logit));
    }
    if constexpr (Mapped) {
      gradient.template apply_through</*MaySmooth=*/false>(this->problem.logit_map, log_sum, x,
                                                           position);
    } else {
      gradient.template apply</*MaySmooth=*/false>(log_sum, x, position);
    }
  }

  WS_DEVICE auto map(State state) const {
    return [this, log_sum = LogSum{state.max, logf(state.sum)}](auto& x, int position) {
      map_pack(log_sum, x[0], position);
    };
  }
};

// Calls body(Tag<Program>{}).
template <class Body>
Status dispatch_loss(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (plan.problem.logit_map.changes_logits()) return body(Tag<Loss<T, true, true>>{});
    return plan.problem.labels.smoothing > 0 ? body(Tag<Loss<T, true>>{})
                                             : body(Tag<Loss<T, false>>{});
  });
}

template <template <class, bool> class Program, class Body>
Status dispatch(const Plan& plan, Body&& body) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return plan.problem.logit_map.changes_logits() ? body(Tag<Program<T, true>>{})
                                                   : body(Tag<Program<T, false>>{});
  });
}

}  // namespace warpsmith::cross_entropy
