// The backward pass of recurrent.cuh, with no state kept for each token.
//
// With r = v - k S, and x = k dS the gradient of the update beta r:
//   dv = beta x    dbeta = x . r    dq = S do    dk = dS (beta r) - S (beta x)    dg = <dS, S>
// S runs forwards in time and dS backwards, but no term except dg needs both at once. So a block
// makes three passes: forwards for r, backwards for x, and forwards again. dg changes from a token
// to the next by dv . v - do . o, and starts afresh from a kept dS every 64 tokens.
#include "kernels/linear_attention/recurrent.cuh"

namespace warpsmith::linear_attention {

// Lane l gets the sum over the warp of element l % Count. Each round halves what a lane holds.
template <int Count>
WS_DEVICE float lane_sums(const float (&values)[Count]) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    const bool is_upper = (lane() & Count / 2) != 0;
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = values[i];
      const float high = values[i + Count / 2];
      kept[i] =
          (is_upper ? high : low) + __shfl_xor_sync(kEveryLane, is_upper ? low : high, Count / 2);
    }
    return lane_sums(kept);
  }
}

// Row lane() % Rows of the warp's share of `matrix`, times the vector that the lanes hold.
template <int Rows>
WS_DEVICE float row_product(const float (&matrix)[Rows], float element) {
  float products[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) products[i] = matrix[i] * element;
  const float sum = lane_sums(products);
  return Rows < kWarpSize ? sum + shuffle_xor(sum, Rows % kWarpSize) : sum;
}

template <int Rows>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    recurrent_gradients(const __grid_constant__ Problem problem) {
  __shared__ typename Recurrence<Rows>::Shared shared;
  ptx::await_previous_grid();
  Recurrence<Rows> own(problem, shared);
  const Span& span = own.span;
  const bool leads = own.warp() == 0 && own.has_column();
  const int row = own.warp() * Rows + lane();
  const bool has_row = lane() < Rows && row < problem.key_width;
  const auto save = [&](int position, float x) {
    if (leads) problem.residuals.at<float>(span, position, own.head)[own.column] = x;
  };
  const auto part_of = [&](const Heads& parts, int position) {
    return parts.at<float>(span, position, ptx::opaque(own.part));
  };
  const auto checkpoint = [&](int position) {
    const int64_t chunk = problem.sequences.first_piece(own.sequence, kChunk) + position / kChunk;
    const int64_t index = chunk * problem.heads * problem.slices + own.part;
    return static_cast<float*>(problem.of_states) + index * Rows * kRecurrentThreads + threadIdx.x;
  };

  float state[Rows];
  own.load(state, problem.initial_state, own.sequence);
  own.template each_token<false, false>([&](const Token<Rows>& token, int position) {
    own.decay(state, token);
    save(position, own.update(state, token).residual);
  });

  float (&of_state)[Rows] = state;
  own.load(of_state, problem.of_final_state, own.sequence);
  own.template each_token<true, true>([&](const Token<Rows>& token, int position) {
    const float residual = token.saved[lane()];
    float x = 0;
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      of_state[i] = fmaf(token.query[own.warp()][i], token.of_output[lane()], of_state[i]);
      x = fmaf(token.key[own.warp()][i], of_state[i], x);
    }
    x = own.column_sums({x, 0}).x;
    const float of_value = token.beta * x;
    const float of_key = row_product(of_state, token.beta * residual);
    const float of_beta = warp_reduce<Sum>(x * residual);
    save(position, of_value);
    if (leads) store_to(problem.of_value, span, position, own.head, own.column, of_value);
    if (has_row) part_of(problem.parts.key, position)[row] = of_key;
    if (threadIdx.x == 0) *part_of(problem.parts.beta, position) = of_beta;
#pragma unroll
    for (int i = 0; i < Rows; ++i)
      of_state[i] = fmaf(-token.key[own.warp()][i], of_value, of_state[i]);
    if (position % kChunk == 0) {
      float* kept = checkpoint(position);
#pragma unroll
      for (int i = 0; i < Rows; ++i) kept[i * kRecurrentThreads] = of_state[i];
    }
    own.decay(of_state, token);
  });
  own.store(of_state, problem.of_initial_state, own.sequence);

  float of_decay = 0;  // this column's share
  own.load(state, problem.initial_state, own.sequence);
  own.template each_token<false, true>([&](const Token<Rows>& token, int position) {
    own.decay(state, token);
    if (position % kChunk == 0) {
      const float* kept = checkpoint(position);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < Rows; ++i) sum = fmaf(kept[i * kRecurrentThreads], state[i], sum);
      of_decay = own.column_sums({sum, 0}).x;
    }
    const float of_value = token.saved[lane()];
    const float of_output = token.of_output[lane()];
    const float of_key = row_product(state, of_value);
    const float output = own.update(state, token).output;
    const float of_query = row_product(state, of_output);
    const float total = warp_reduce<Sum>(of_decay);
    if (has_row) {
      part_of(problem.parts.key, position)[row] -= of_key;
      part_of(problem.parts.query, position)[row] = of_query * problem.scale;
    }
    if (threadIdx.x == 0) *part_of(problem.parts.log_decay, position) = total;
    of_decay += of_value * token.value[lane()] - of_output * output;
  });
}

Status launch_recurrent_gradients(const Plan& plan, Stream stream) {
  const bool is_narrow = recurrent_rows(plan.problem.key_width) == 16;
  return launch_kernel("linear_attention::recurrent_gradients",
                       is_narrow ? recurrent_gradients<16> : recurrent_gradients<32>,
                       recurrent_shape(plan.problem), stream, plan.problem);
}

}  // namespace warpsmith::linear_attention
