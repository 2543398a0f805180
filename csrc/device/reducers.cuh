// Reducers for warp_reduce and the wider scopes. push() adds one element; a thread pushes its
// elements in the order of their positions. padding() is an element that changes nothing.
#pragma once

#include "device/numeric.cuh"
#include "device/warp.cuh"

namespace warpsmith {

struct Sum {
  using State = float;
  static WS_DEVICE State identity() { return 0.0F; }
  static WS_DEVICE float padding() { return 0.0F; }
  static WS_DEVICE State merge(State a, State b) { return a + b; }
  static WS_DEVICE State push(State state, float x, int64_t) { return state + x; }
};

struct WholeSum {
  using State = uint64_t;
  static WS_DEVICE State identity() { return 0; }
  static WS_DEVICE State merge(State a, State b) { return a + b; }
};

// Two sums side by side.
struct SumOfPairs {
  using State = float2;
  static WS_DEVICE State identity() { return {0.0F, 0.0F}; }
  static WS_DEVICE State merge(State a, State b) { return {a.x + b.x, a.y + b.y}; }
};

// The mean, and the sum of squared distances from it, in one pass (Welford's method, and Chan's to
// merge). Only differences are added up, so a large common offset neither cancels nor overflows,
// and equal elements give their very value.
struct Moments {
  struct State {
    float count;
    float mean;
    float squares;
  };
  static WS_DEVICE State identity() { return {0.0F, 0.0F, 0.0F}; }
  // From the larger part's mean, which an empty part then leaves exactly as it is.
  static WS_DEVICE State merge(State a, State b) {
    const float count = a.count + b.count;
    const bool a_leads = a.count >= b.count;
    const float mean = a_leads ? a.mean : b.mean;
    const float distance = (a_leads ? b.mean : a.mean) - mean;
    const float shift =
        distance * (fminf(a.count, b.count) * ptx::reciprocal_approx(fmaxf(count, 1.0F)));
    return {count, mean + shift,
            fmaf(distance, shift * fmaxf(a.count, b.count), a.squares + b.squares)};
  }
  template <int N>
  static WS_DEVICE State push_all(State state, const float (&x)[N]) {
    const float pivot = state.count > 0 ? state.mean : x[0];
    float sum = 0.0F;
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum += x[i] - pivot;
      squares = fmaf(x[i] - pivot, x[i] - pivot, squares);
    }
    const float count = state.count + N;
    const float shift = sum * ptx::reciprocal_approx(count);
    return {count, pivot + shift, state.squares + fmaf(-sum, shift, squares)};
  }
  // Plain sums in two rounds, about the first lane's mean and then about the group's.
  template <int N>
  static WS_DEVICE void merge_lanes(State (&states)[N], int lanes) {
    float pivots[N];
    float2 sums[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pivots[i] = __shfl_sync(0xffffffffU, states[i].mean, 0, smaller(lanes, kWarpSize));
      sums[i] = {states[i].count, states[i].count * (states[i].mean - pivots[i])};
    }
    warp_reduce_each<SumOfPairs>(sums, lanes);
    float squares[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float mean = fmaf(sums[i].y, ptx::reciprocal_approx(fmaxf(sums[i].x, 1.0F)), pivots[i]);
      const float distance = states[i].mean - mean;
      squares[i] = fmaf(states[i].count * distance, distance, states[i].squares);
      states[i] = {sums[i].x, mean};
    }
    warp_reduce_each<Sum>(squares, lanes);
#pragma unroll
    for (int i = 0; i < N; ++i) states[i].squares = squares[i];
  }
};

template <>
inline constexpr bool kMergesLanes<Moments> = true;

struct Max {
  using State = float;
  static WS_DEVICE State identity() { return minus_infinity(); }
  static WS_DEVICE float padding() { return minus_infinity(); }
  static WS_DEVICE State merge(State a, State b) { return ptx::max_or_nan(a, b); }
  static WS_DEVICE State push(State state, float x, int64_t) { return merge(state, x); }
};

// Whether `x` displaces `best` as a maximum. NaN counts as the largest value.
WS_DEVICE bool exceeds(float x, float best) {
  return !(x <= best) && best == best;
}

// The first position of the maximum. The identity's 0 wins only if every element is -inf, and is
// then right.
template <class Position>
struct ArgMaxWith {
  struct State {
    Position position;
    float value;
  };
  static WS_DEVICE State identity() { return {0, minus_infinity()}; }
  static WS_DEVICE float padding() { return minus_infinity(); }
  static WS_DEVICE State merge(State a, State b) {
    const bool b_wins =
        exceeds(b.value, a.value) || (!exceeds(a.value, b.value) && b.position < a.position);
    return {b_wins ? b.position : a.position, b_wins ? b.value : a.value};
  }
  static WS_DEVICE State push(State state, float x, Position position) {
    const bool wins = exceeds(x, state.value);
    return {wins ? position : state.position, wins ? x : state.value};
  }
};
using ArgMax = ArgMaxWith<int64_t>;

// A reducer for positions that count from somewhere nearby, and so fit in one register.
template <class Reducer>
struct Nearby : Reducer {
  static WS_DEVICE auto counted_from(int64_t, typename Reducer::State state) { return state; }
};

template <>
struct Nearby<ArgMax> : ArgMaxWith<int> {
  static WS_DEVICE ArgMax::State counted_from(int64_t origin, State state) {
    return {origin + state.position, state.value};
  }
};

// The maximum, and how many elements equal it. Under a maximum of -inf, padding is counted too.
struct MaxAndTies {
  struct State {
    float value;
    float ties;
  };
  static WS_DEVICE State identity() { return {minus_infinity(), 0.0F}; }
  static WS_DEVICE float padding() { return minus_infinity(); }
  static WS_DEVICE State merge(State a, State b) {
    const float value = ptx::max_or_nan(a.value, b.value);
    return {value, (a.value == value ? a.ties : 0.0F) + (b.value == value ? b.ties : 0.0F)};
  }
  static WS_DEVICE State push(State state, float x, int64_t) { return merge(state, {x, 1.0F}); }
};

// Softmax's two statistics in one pass: the maximum, and the sum of exp(x - maximum). When the
// maximum rises, the sum so far is rescaled. It starts at the lowest finite value rather than -inf,
// so that a masked element gives exp(-inf) = 0 and not exp(-inf + inf) = NaN.
template <class Math>
struct MaxAndExpSum {
  struct State {
    float max;
    float sum;
  };
  static WS_DEVICE State identity() { return {kLowestFloat, 0.0F}; }
  static WS_DEVICE State merge(State a, State b) {
    const bool a_leads = a.max >= b.max;
    const float decay = Math::exp(-fabsf(a.max - b.max));
    return {fmaxf(a.max, b.max), fmaf(a_leads ? b.sum : a.sum, decay, a_leads ? a.sum : b.sum)};
  }
  // Several at once need only one rescaling.
  template <int N>
  static WS_DEVICE State push_all(State state, const float (&x)[N]) {
    float max = state.max;
#pragma unroll
    for (int i = 0; i < N; ++i) max = fmaxf(max, x[i]);
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += Math::exp(x[i] - max);
    return {max, fmaf(state.sum, Math::exp(state.max - max), sum)};
  }
};

}  // namespace warpsmith
