// The rule as it is written, one token after another, in float32.
//
// The state's columns do not depend on each other, so a block takes 32 of one head's. A lane has
// one column, and a warp has an eighth of its rows, in registers. Each token costs one barrier, at
// which the warps add up k S and q S. Latency bounds it: it is for short inputs, and for float32.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/launchers.h"
#include "kernels/linear_attention/lines.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

inline constexpr int kRecurrentThreads = kRecurrentWarps * kWarpSize;

// A token as the recurrence wants it: the queries and the keys are normalised and scaled.
template <int Rows>
struct alignas(kVectorBytes) Token {
  float query[kRecurrentWarps][Rows];
  float key[kRecurrentWarps][Rows];
  float value[kWarpSize];
  float of_output[kWarpSize];
  float saved[kWarpSize];  // by an earlier pass of the backward kernel
  float decay;
  float beta;
  float overlap;  // q . k
};

template <int Rows>
class Recurrence {
 public:
  struct Shared {
    Token<Rows> tokens[kRecurrentWarps];
    float2 sums[2][kRecurrentWarps][kWarpSize];  // tokens alternate, so one barrier is enough
  };
  using Column = float[Rows];

  WS_DEVICE Recurrence(const Problem& problem, Shared& shared)
      : problem_(problem), shared_(shared) {
    const unsigned slices = (problem.value_width + kWarpSize - 1) / kWarpSize;
    part = blockIdx.x % (slices * problem.heads);
    sequence = blockIdx.x / (slices * problem.heads);
    head = part / slices;
    column = part % slices * kWarpSize + lane();
    span = problem.sequences.span(sequence);
  }

  static WS_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  WS_DEVICE bool has_column() const { return column < problem_.value_width; }

  WS_DEVICE void load(Column& own, const float* states, int64_t state) const {
#pragma unroll
    for (int i = 0; i < Rows; ++i) own[i] = 0;
    each_row(states, state, [&](int i, const float& stored) { own[i] = stored; });
  }

  WS_DEVICE void store(const Column& own, float* states, int64_t state) const {
    each_row(states, state, [&](int i, float& stored) { stored = own[i]; });
  }

  // Calls visit(token, position). Each warp fetches one of eight tokens, so they wait together.
  template <bool Backwards, bool WithGradients, class Visit>
  WS_DEVICE void each_token(Visit visit) {
    const int batches = (span.length + kRecurrentWarps - 1) / kRecurrentWarps;
#pragma unroll 1
    for (int batch = 0; batch < batches; ++batch) {
      const int first = (Backwards ? batches - 1 - batch : batch) * kRecurrentWarps;
      const int count = smaller(span.length - first, kRecurrentWarps);
      __syncthreads();
      if (warp() < count) fetch<WithGradients>(shared_.tokens[warp()], first + warp());
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int place = Backwards ? count - 1 - i : i;
        visit(shared_.tokens[place], first + place);
      }
    }
  }

  // Over the warps, and so over the rows of this lane's column.
  WS_DEVICE float2 column_sums(float2 own) {
    turn_ ^= 1;
    shared_.sums[turn_][warp()][lane()] = own;
    __syncthreads();
    float2 total{0, 0};
#pragma unroll
    for (const auto& sums : shared_.sums[turn_]) total = SumOfPairs::merge(total, sums[lane()]);
    return total;
  }

  static WS_DEVICE void decay(Column& state, const Token<Rows>& token) {
#pragma unroll
    for (float& x : state) x *= token.decay;
  }

  struct Step {
    float residual;  // v - k S
    float output;
  };

  // On a state that has decayed. q S is taken before the update, to share the barrier with k S.
  WS_DEVICE Step update(Column& state, const Token<Rows>& token) {
    float2 read{0, 0};
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      read.x = fmaf(token.key[warp()][i], state[i], read.x);
      read.y = fmaf(token.query[warp()][i], state[i], read.y);
    }
    read = column_sums(read);
    const float residual = token.value[lane()] - read.x;
    const float change = token.beta * residual;
#pragma unroll
    for (int i = 0; i < Rows; ++i) state[i] = fmaf(token.key[warp()][i], change, state[i]);
    return {residual, fmaf(token.overlap, change, read.y)};
  }

  int sequence;
  int head;
  int part;  // among the slices of all heads
  int column;
  Span span;

 private:
  template <class Float, class Visit>
  WS_DEVICE void each_row(Float* states, int64_t state, Visit visit) const {
    if (states == nullptr || !has_column()) return;
    // Or each row's address would keep two registers from the first load to the last store.
    const int first = ptx::opaque(warp() * Rows);
    const int64_t width = ptx::opaque(problem_.value_width);
    Lines<Float> rows{states + problem_.state_offset(state, head) + first * width + column, width};
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      if (Float* own = rows.next(); first + i < problem_.key_width) visit(i, *own);
    }
  }

  template <bool WithGradients>
  WS_DEVICE void fetch(Token<Rows>& token, int position) const {
    constexpr int kEach = kRecurrentWarps * Rows / kWarpSize;
    // Or every tensor's address is worked out before the loop, and kept in registers.
    const int head = ptx::opaque(this->head);
    const int lane = ptx::opaque(warpsmith::lane());
    const auto own = [&](const Heads& tensor) {
      const float x = load_from(tensor, span, position, head, has_column() ? column : 0);
      return has_column() ? x : 0.0F;
    };
    float query[kEach];
    float key[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = i * kWarpSize + lane;
      const bool exists = row < problem_.key_width;
      const auto element = [&](const Heads& tensor) {
        const float x = load_from(tensor, span, position, head / problem_.group, exists ? row : 0);
        return exists ? x : 0.0F;
      };
      query[i] = element(problem_.query);
      key[i] = element(problem_.key);
    }
    Gates gates = load_gates(problem_, span, position, head);
    token.value[lane] = own(problem_.value);
    if constexpr (WithGradients) {
      token.of_output[lane] = own(problem_.of_output);
      token.saved[lane] = own(problem_.residuals);
    }
    gates = activated(problem_, gates, head);
    float sums[3] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      sums[0] = fmaf(query[i], query[i], sums[0]);
      sums[1] = fmaf(key[i], key[i], sums[1]);
      sums[2] = fmaf(query[i], key[i], sums[2]);
    }
    warp_reduce_each<Sum>(sums, kWarpSize);
    const bool normalises = problem_.normalises;
    const float of_query = problem_.scale * (normalises ? rsqrtf(sums[0] + kNormEpsilon) : 1.0F);
    const float of_key = normalises ? rsqrtf(sums[1] + kNormEpsilon) : 1.0F;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = i * kWarpSize + lane;
      token.query[row / Rows][row % Rows] = query[i] * of_query;
      token.key[row / Rows][row % Rows] = key[i] * of_key;
    }
    if (lane != 0) return;
    token.decay = expf(gates.log_decay);
    token.beta = gates.beta;
    token.overlap = sums[2] * of_query * of_key;
  }

  const Problem& problem_;
  Shared& shared_;
  int turn_ = 0;
};

inline LaunchShape recurrent_shape(const Problem& problem) {
  const int64_t parts = problem.heads * ceil_div(problem.value_width, kWarpSize);
  return LaunchShape{problem.sequences.count * parts, kRecurrentThreads}.starting_early();
}

}  // namespace warpsmith::linear_attention
