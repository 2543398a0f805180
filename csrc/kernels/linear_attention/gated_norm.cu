// A team of threads takes a row, one pack each, and then further rows. A thread keeps its columns,
// so their weights and the sums for the weights' gradient stay in its registers. The backward pass
// finds the norm again, in the same reduction as its dot product. Memory bandwidth bounds both.
#include "device/activations.cuh"
#include "device/block.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/linear_attention/gated_norm.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

template <class T>
WS_DEVICE ValueAndSlope gate_at(float x, bool has_silu) {
  const float decay = MathFor<T>::exp(-fabsf(x));
  const float upper = MathFor<T>::divide(1.0F, 1.0F + decay);
  const float lower = decay * upper;
  const float sigmoid = x > 0.0F ? upper : lower;
  if (!has_silu) return {sigmoid, upper * lower};
  return {x * sigmoid, fmaf(x, upper * lower, sigmoid)};
}

template <class T, int N, bool IsGradient>
__global__ void __launch_bounds__(kWidestTeam)
    gated_norm(const __grid_constant__ NormProblem problem) {
  const RowTeam team{problem.team};
  const int column = team.member() * N;
  const bool has_columns = column < problem.width && team.in_grid() < problem.teams;
  ptx::await_previous_grid();
  float weights[N];
  float of_weights[N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i)
    weights[i] =
        load_unbranched(problem.weight.dtype, problem.weight.data, has_columns ? column + i : 0);

  const auto load = [&](const Heads& tensor, int64_t row) {
    const T* source = static_cast<const T*>(tensor.data) + row * tensor.token + column;
    return has_columns && row < problem.rows ? load_pack<N>(source) : Pack<T, N>{};
  };
  // The forward pass has the registers to ask for its next row before it reduces this one.
  Pack<T, N> fetched[2] = {};
  const auto fetch = [&](int64_t row) {
    fetched[0] = load(problem.input, row);
    fetched[1] = load(problem.gate, row);
  };
  if constexpr (!IsGradient) fetch(team.in_grid());

  // All threads make the same number of rounds, since a warp's teams shuffle together.
  for (int64_t first = 0; first < problem.rows; first += problem.teams) {
    const int64_t row = first + team.in_grid();
    const bool exists = has_columns && row < problem.rows;
    const auto store = [&](void* target, const float (&values)[N]) {
      if (exists)
        store_pack(static_cast<T*>(target) + row * problem.width + column, narrow<T>(values));
    };
    if constexpr (IsGradient) fetch(row);
    const Pack<T, N> packs[3] = {fetched[0], fetched[1],
                                 IsGradient ? load(problem.of_output, row) : Pack<T, N>{}};
    if constexpr (!IsGradient) fetch(row + problem.teams);
    float x[N];
    float gates[N];
    float grads[N];
    widen(packs[0], x);
    widen(packs[1], gates);
    widen(packs[2], grads);
    float2 sums{0, 0};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const ValueAndSlope gate = gate_at<T>(gates[i], problem.has_silu);
      gates[i] = weights[i] * (IsGradient ? grads[i] * gate.slope : gate.value);
      grads[i] *= gate.value;
      sums.x = fmaf(x[i], x[i], sums.x);
      if (IsGradient && exists) sums.y = fmaf(grads[i] * weights[i], x[i], sums.y);
    }
    if (team.is_block()) __syncthreads();
    sums = team.reduce<SumOfPairs>(sums);
    const float factor = rsqrtf(sums.x / problem.width + problem.epsilon);
    const float along = sums.y * factor / problem.width;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x[i] *= factor;
      gates[i] *= x[i];
      if (exists) of_weights[i] = fmaf(grads[i], x[i], of_weights[i]);
      grads[i] = factor * fmaf(-along, x[i], grads[i] * weights[i]);
    }
    store(IsGradient ? problem.of_gate : problem.output, gates);
    if constexpr (IsGradient) store(problem.output, grads);
  }
  if (IsGradient && has_columns)
    scatter(problem.of_weight + team.in_grid() * problem.width + column, of_weights);
}

Status launch(const NormPlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{plan.blocks, plan.threads};
  return dispatch_floating(plan.problem.input.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int N = kVectorWidth<T>;
    const bool is_scalar = plan.variant == Packs::kScalar;
    const auto forward = is_scalar ? gated_norm<T, 1, false> : gated_norm<T, N, false>;
    const auto backward = is_scalar ? gated_norm<T, 1, true> : gated_norm<T, N, true>;
    return launch_kernel("linear_attention::gated_norm", plan.is_gradient ? backward : forward,
                         shape.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::linear_attention
