// A thread takes a few channels of a run of tokens, and slides a window of four inputs along it in
// registers. It loads several tokens before it uses any. Memory bandwidth bounds both passes.
//
// Only a sequence's first run touches its state, and reads it before it writes, so the state can be
// updated in place. The backward pass computes the sums again, and goes three tokens past its run.
#include "device/activations.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/linear_attention/causal_conv.h"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/launchers.h"
#include "kernels/linear_attention/lines.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

inline constexpr int kHalo = kTaps - 1;

template <class T, int N, int Run>
class Filter {
 public:
  WS_DEVICE explicit Filter(const ConvProblem& problem) : problem_(problem) {
    const Piece piece = problem.sequences.piece(blockIdx.x / problem.blocks_across, Run);
    channel = (blockIdx.x % problem.blocks_across * kConvThreads + threadIdx.x) * N;
    span = problem.sequences.span(piece.sequence);
    slot = problem.sequences.state_of(piece.sequence);
    begin = piece.number * Run;
    end = smaller(begin + Run, span.length);
  }

  WS_DEVICE bool has_work() const { return begin == 0 || (begin > 0 && begin < end); }
  WS_DEVICE bool has_tap(int tap) const { return tap >= kTaps - problem_.width; }

  template <class Element>
  WS_DEVICE Element* in(const Heads& tensor, int token) const {
    return tensor.at<Element>(span, token, 0) + channel;
  }

  // Of a state's tokens, counted back from its end: -1 is the latest. Null if it has no such one.
  template <class Element, class Void>
  WS_DEVICE Element* in_state(Void* states, int token) const {
    const int kept = problem_.width - 1;
    if (states == nullptr || token < -kept || token >= 0) return nullptr;
    return static_cast<Element*>(states) + (slot * kept + kept + token) * problem_.channels +
           channel;
  }

  static WS_DEVICE Pack<T, N> or_zeros(const T* source) {
    return source != nullptr ? load_pack<N>(source) : Pack<T, N>{};
  }

  WS_DEVICE Pack<T, N> input(int token) const {
    return or_zeros(token >= 0 ? in<const T>(problem_.input, token)
                               : in_state<const T>(problem_.initial_state, token));
  }

  WS_DEVICE void start() {
    Pack<T, N> earlier[kHalo];
#pragma unroll
    for (int i = 0; i < kHalo; ++i) earlier[i] = input(begin - kHalo + i);
    const Heads& weight = problem_.weight;
    const bool has_bias = problem_.bias.data != nullptr;
    const Heads& bias = has_bias ? problem_.bias : weight;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t first = int64_t{channel + i} * problem_.width;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int own = larger(tap - kTaps + problem_.width, 0);
        weights[tap][i] = load_unbranched(weight.dtype, weight.data, first + own);
      }
      const float loaded = load_unbranched(bias.dtype, bias.data, channel + i);
      bias_[i] = has_bias ? loaded : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < kHalo; ++i) widen(earlier[i], window[i + 1]);
  }

  // Moves the window on, and gives the sums before the activation.
  WS_DEVICE void slide(const Pack<T, N>& next, float (&sums)[N]) {
    float newest[N];
    widen(next, newest);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] = bias_[i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        window[tap][i] = tap == kHalo ? newest[i] : window[(tap + 1) % kTaps][i];
        if (has_tap(tap)) sums[i] = fmaf(weights[tap][i], window[tap][i], sums[i]);
      }
    }
  }

  int channel;
  Span span;
  int64_t slot;
  int begin;
  int end;
  float weights[kTaps][N];
  float window[kTaps][N];

 private:
  const ConvProblem& problem_;
  float bias_[N];
};

template <class T, int N>
__global__ void __launch_bounds__(kConvThreads, 4)
    convolve(const __grid_constant__ ConvProblem problem) {
  constexpr int kAtOnce = 8;
  ptx::await_previous_grid();
  Filter<T, N, kConvRun> own(problem);
  if (own.channel >= problem.channels || !own.has_work()) return;
  Lines<T> output{own.template in<T>(problem.output, own.begin), problem.output.token};
  if (own.slot < 0) {
    const auto blank = Pack<T, N>::filled(from_float<T>(blank_for(own.slot)));
    for (int token = own.begin; token < own.end; ++token) store_pack(output.next(), blank);
    return;
  }

  Pack<T, N> last[kHalo];
  if (own.begin == 0) {
#pragma unroll
    for (int i = 0; i < kHalo; ++i) last[i] = own.input(own.span.length - kHalo + i);
  }
  own.start();
  Lines<const T> input{own.template in<const T>(problem.input, own.begin), problem.input.token};
#pragma unroll 1
  for (int token = own.begin; token < own.end; token += kAtOnce) {
    Pack<T, N> packs[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const T* source = input.next(); token + i < own.end) packs[i] = load_pack<N>(source);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (token + i >= own.end) break;
      float sums[N];
      own.slide(packs[i], sums);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] = problem.has_silu ? Silu<T>::value(sums[j]) : sums[j];
      store_pack(output.next(), narrow<T>(sums));
    }
  }
  if (own.begin != 0) return;
#pragma unroll
  for (int i = 0; i < kHalo; ++i) {
    if (T* kept = own.template in_state<T>(problem.final_state, i - kHalo))
      store_pack(kept, last[i]);
  }
}

template <class T, int N>
class BackwardRun {
 public:
  using Own = Filter<T, N, kConvGradientRun>;

  WS_DEVICE BackwardRun(const ConvProblem& problem, Own& own, float (&of_parameters)[kTaps + 1][N])
      : problem_(problem),
        own_(own),
        of_parameters_(of_parameters),
        input_{own.template in<const T>(problem.input, own.begin), problem.input.token},
        of_output_{own.template in<const T>(problem.of_output, own.begin), problem.of_output.token},
        of_input_{own.template in<T>(problem.output, own.begin - kHalo), problem.output.token} {}

  WS_DEVICE void run() {
    Tokens next = load(own_.begin);
    own_.start();
#pragma unroll 1
    for (int first = own_.begin; first < own_.end + kHalo; first += kAtOnce) {
      const Tokens tokens = next;
      next = load(first + kAtOnce);
      // The tests at a run's ends take more instructions than the arithmetic does.
      const bool is_inside = first > own_.begin && first + kAtOnce <= own_.end;
      is_inside ? advance<true>(tokens, first) : advance<false>(tokens, first);
    }
  }

 private:
  static constexpr int kAtOnce = 4;
  static_assert(kAtOnce >= kHalo);

  struct Tokens {
    Pack<T, N> input[kAtOnce];
    Pack<T, N> of_output[kAtOnce];
  };

  WS_DEVICE Tokens load(int first) {
    const int count = smaller(own_.end + kHalo, own_.span.length) - first;
    Tokens tokens{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const T* source = input_.next(); i < count) tokens.input[i] = load_pack<N>(source);
      if (const T* source = of_output_.next(); i < count)
        tokens.of_output[i] = load_pack<N>(source);
    }
    return tokens;
  }

  template <bool Inside>
  WS_DEVICE void advance(const Tokens& tokens, int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = Inside || first + i < own_.span.length;
      const bool is_own = Inside || first + i < own_.end;
      float sums[N];
      float grads[N];
      own_.slide(tokens.input[i], sums);
      widen(tokens.of_output[i], grads);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (problem_.has_silu && exists) grads[j] *= Silu<T>::with_slope(sums[j]).slope;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          float& of_window = of_window_[tap][j];
          float& of_tap = of_parameters_[tap][j];
          of_window = tap == kHalo ? 0.0F : of_window_[(tap + 1) % kTaps][j];
          if (own_.has_tap(tap)) of_window = fmaf(own_.weights[tap][j], grads[j], of_window);
          if (is_own) of_tap = fmaf(grads[j], own_.window[tap][j], of_tap);
        }
        if (is_own) of_parameters_[kTaps][j] += grads[j];
      }
      // The oldest input in the window has now had all its uses, but for the final state's.
      T* target = of_input_.next();
      if constexpr (!Inside) target = finish_at_edge(first + i - kHalo, target);
      if (Inside || target != nullptr) store_pack(target, narrow<T>(of_window_[0]));
    }
  }

  // Gives the place of that token's gradient, if it is this run's to write.
  WS_DEVICE T* finish_at_edge(int token, T* in_input) {
    if (token >= own_.end || (token < own_.begin && own_.begin != 0)) return nullptr;
    const int from_end = token - own_.span.length;
    if (const T* kept = own_.template in_state<const T>(problem_.of_final_state, from_end)) {
      float grads[N];
      widen(load_pack<N>(kept), grads);
#pragma unroll
      for (int j = 0; j < N; ++j) of_window_[0][j] += grads[j];
    }
    return token >= 0 ? in_input : own_.template in_state<T>(problem_.final_state, token);
  }

  const ConvProblem& problem_;
  Own& own_;
  float (&of_parameters_)[kTaps + 1][N];
  Lines<const T> input_;
  Lines<const T> of_output_;
  Lines<T> of_input_;
  float of_window_[kTaps][N] = {};
};

template <class T, int N>
__global__ void __launch_bounds__(kConvThreads, 3)
    convolve_backward(const __grid_constant__ ConvProblem problem) {
  ptx::await_previous_grid();
  Filter<T, N, kConvGradientRun> own(problem);
  if (own.channel >= problem.channels) return;
  float of_parameters[kTaps + 1][N] = {};
  if (own.has_work()) BackwardRun<T, N>(problem, own, of_parameters).run();
  const int64_t first = int64_t{blockIdx.x / problem.blocks_across} * (kTaps + 1);
#pragma unroll
  for (int i = 0; i <= kTaps; ++i) {
    float* target = problem.of_parameters + (first + i) * problem.channels + own.channel;
    store_pack(target, narrow<float>(of_parameters[i]));
  }
}

Status launch(const ConvPlan& plan, void* /*workspace*/, Stream stream) {
  const ConvProblem& problem = plan.problem;
  const LaunchShape shape{plan.blocks, kConvThreads};
  WS_RETURN_IF_FAILED(dispatch_floating(problem.input.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const bool is_scalar = plan.variant == Packs::kScalar;
    const auto forward = is_scalar ? convolve<T, 1> : convolve<T, kConvPack>;
    const auto backward = is_scalar ? convolve_backward<T, 1> : convolve_backward<T, kConvPack>;
    return launch_kernel("linear_attention::convolve", plan.is_gradient ? backward : forward,
                         shape.starting_early(), stream, problem);
  }));
  return launch_blanks(problem.sequences, {{problem.output}}, stream);
}

}  // namespace warpsmith::linear_attention
