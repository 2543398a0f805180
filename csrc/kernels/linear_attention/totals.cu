// Adds up the parts of the gradients that several blocks share, in a fixed order.
//
// A warp takes one key head of one token. After the recurrent kernel it also takes the gradients
// back through the norm, which needs their whole sum. Memory bandwidth bounds it.
#include "device/fragment.cuh"
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

inline constexpr int kTotalsWarps = 8;

struct KeyHead {
  Span token;
  int head;
};

WS_DEVICE void add_up_vectors(const Problem& problem, const KeyHead& at, const Heads& parts,
                              const Heads& totals, const Heads* normalised) {
  constexpr int kEach = kWidestRecurrentKey / kWarpSize;
  const int count = problem.group * problem.slices;
  float sums[kEach] = {};
  float inputs[kEach] = {};
  const auto each_column = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kWarpSize + lane() < problem.key_width) visit(i, i * kWarpSize + lane());
    }
  };
  for (int part = at.head * count; part < (at.head + 1) * count; ++part)
    each_column([&](int i, int column) { sums[i] += load_from(parts, at.token, 0, part, column); });
  float inverse_norm = 1;
  float along = 0;
  if (normalised != nullptr) {
    float2 dots{0, 0};
    each_column([&](int i, int column) {
      inputs[i] = load_from(*normalised, at.token, 0, at.head, column);
      dots = {fmaf(inputs[i], inputs[i], dots.x), fmaf(inputs[i], sums[i], dots.y)};
    });
    dots = warp_reduce<SumOfPairs>(dots);
    inverse_norm = rsqrtf(dots.x + kNormEpsilon);
    along = dots.y * inverse_norm * inverse_norm;
  }
  each_column([&](int i, int column) {
    store_to(totals, at.token, 0, at.head, column, inverse_norm * (sums[i] - along * inputs[i]));
  });
}

WS_DEVICE void add_up_gates(const Problem& problem, const KeyHead& at, const Heads& parts,
                            const Heads& totals) {
  for (int i = lane(); i < problem.group; i += kWarpSize) {
    const int head = at.head * problem.group + i;
    float sum = 0;
    for (int slice = 0; slice < problem.slices; ++slice)
      sum += *parts.at<float>(at.token, 0, head * problem.slices + slice);
    store_to(totals, at.token, 0, head, 0, sum);
  }
}

__global__ void __launch_bounds__(kTotalsWarps* kWarpSize)
    add_up(const __grid_constant__ Problem problem, bool normalises) {
  ptx::await_previous_grid();
  const int heads = problem.heads / problem.group;
  const int tokens = problem.sequences.tokens;
  const int64_t index = thread_in_grid() / kWarpSize;
  const int64_t token = index / heads;
  if (token >= int64_t{tokens} * problem.sequences.samples()) return;
  const KeyHead at{{static_cast<int>(token / tokens), static_cast<int>(token % tokens), 1},
                   static_cast<int>(index % heads)};
  const Summed& parts = problem.parts;
  const Summed& totals = problem.totals;
  add_up_vectors(problem, at, parts.query, totals.query, normalises ? &problem.query : nullptr);
  add_up_vectors(problem, at, parts.key, totals.key, normalises ? &problem.key : nullptr);
  add_up_gates(problem, at, parts.log_decay, totals.log_decay);
  add_up_gates(problem, at, parts.beta, totals.beta);
}

Status launch_totals(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const int64_t tokens = int64_t{problem.sequences.samples()} * problem.sequences.tokens;
  const LaunchShape shape{ceil_div(tokens * (problem.heads / problem.group), kTotalsWarps),
                          kTotalsWarps * kWarpSize};
  const bool normalises = problem.normalises && plan.variant == Variant::kRecurrent;
  return launch_kernel("linear_attention::add_up", add_up, shape.starting_early(), stream, problem,
                       normalises);
}

}  // namespace warpsmith::linear_attention
