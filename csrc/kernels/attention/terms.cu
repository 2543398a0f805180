// What comes before and after the backward pass's products. A block takes a tile of queries, and
// memory bandwidth bounds both.
#include "device/fragment.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/problem.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kTermThreads = 256;
inline constexpr int kTermLanes = 8;

// This lane's share of an output's dot product with its gradient.
template <class T>
WS_DEVICE float delta_share(const GradientProblem& problem, const Job& job, int token) {
  constexpr int N = kVectorWidth<T>;
  const T* output =
      static_cast<T*>(problem.output.data) + problem.output.offset(job.sample, job.head, token);
  const T* gradient = static_cast<T*>(problem.of_output.data) +
                      problem.of_output.offset(job.sample, job.head, token);
  const int member = threadIdx.x % kTermLanes;
  float sum = 0;
  if (!problem.output.in_vectors || !problem.of_output.in_vectors) {
    for (int i = member; i < problem.output.width; i += kTermLanes)
      sum = fmaf(to_float(output[i]), to_float(gradient[i]), sum);
    return sum;
  }
#pragma unroll 2
  for (int i = member * N; i < problem.output.width; i += kTermLanes * N) {
    float a[N];
    float b[N];
    widen(load_pack<N>(output + i), a);
    widen(load_pack<N>(gradient + i), b);
#pragma unroll
    for (int j = 0; j < N; ++j) sum = fmaf(a[j], b[j], sum);
  }
  return sum;
}

// Writes each query's terms, with eight lanes a query, and clears any sums. A query past the end
// gets an infinite sum, and so no weight.
template <class T>
__global__ void __launch_bounds__(kTermThreads)
    terms(const __grid_constant__ GradientProblem problem) {
  ptx::await_previous_grid();
  const Job job = problem.by_queries.job(problem, blockIdx.x);
  if (job.row < 0) return;
  const int rows = problem.by_queries.rows;
  const int64_t tile = problem.query_tile(job, job.head, job.row);
  for (int i = 4 * threadIdx.x; i < problem.query_sums_a_tile; i += 4 * kTermThreads)
    store_pack(problem.query_sums + tile * problem.query_sums_a_tile + i, Pack<float>{});

  for (int row = threadIdx.x / kTermLanes; row < rows; row += kTermThreads / kTermLanes) {
    const int token = job.queries.start + job.row + row;
    float2 kept{0.0F, -minus_infinity()};
    float delta = 0;
    if (job.row + row < job.queries.length) {
      kept = *reinterpret_cast<float2*>(problem.statistics +
                                        problem.statistics_offset(job.sample, job.head, token));
      delta = delta_share<T>(problem, job, token);
    }
    delta = warp_reduce<Sum>(delta, kTermLanes);
    if (threadIdx.x % kTermLanes != 0) continue;
    float* own = problem.terms + tile * kTerms * rows + row;
    own[kLogSum * rows] = (problem.mask.is_additive() ? kept.y : kept.x + kept.y) * kLog2E;
    own[kDelta * rows] = delta;
    own[kShift * rows] = kept.x;
    // A sink is a score whose weight's gradient is 0.
    if (problem.of_sinks != nullptr && job.row + row < job.queries.length) {
      const float sink = load_as(problem.sinks.dtype, problem.sinks.data, job.head);
      problem.of_sinks[problem.statistics_offset(job.sample, job.head, token) / 2] =
          -expf(sink - kept.x - kept.y) * delta;
    }
  }
}

// Scales and rounds the sums, which lie as warps held them: in eight patches of 16 x 64, down and
// then across, each in fragments of 8 columns. A thread takes what four lanes had of one fragment.
template <class T>
__global__ void __launch_bounds__(2 * kTermThreads)
    query_gradients(const __grid_constant__ GradientProblem problem) {
  ptx::await_previous_grid();
  const Job job = problem.by_queries.job(problem, blockIdx.x);
  if (job.row < 0) return;
  const int fragment = threadIdx.x % 8;
  const int line = threadIdx.x / 8 % 8;
  const int patch = threadIdx.x / 64;
  const float* sums = problem.query_sums +
                      problem.query_tile(job, job.head, job.row) * kQuerySumsATile +
                      (patch * 8 + fragment) * kWarpSize * 4;
  const bool by_element = problem.query_sums_by_element;
  Pack<float> held[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    held[i] = load_pack<4>(sums + 4 * (by_element ? 8 * i + line : kLanesInRow * line + i));
  float values[2][8];
#pragma unroll
  for (int i = 0; i < kLanesInRow; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      values[j / 2][2 * i + j % 2] = (by_element ? held[j][i] : held[i][j]) * problem.scale;
  }

  const int patches_down = problem.by_queries.rows / kWarpRows;
  const int row = job.row + patch % patches_down * kWarpRows + line;
  const int column = patch / patches_down * kPanelWidth + 8 * fragment;
  const Heads& heads = problem.of_query;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row + 8 * half >= job.queries.length || column >= heads.width) return;
    const int64_t offset = heads.offset(job.sample, job.head, job.queries.start + row + 8 * half);
    store_pack(static_cast<T*>(heads.data) + offset + column, narrow<T>(values[half]));
  }
}

Status launch_terms(const GradientProblem& problem, Stream stream) {
  const LaunchShape shape{problem.by_queries.jobs, kTermThreads};
  return dispatch_floating(problem.dtype, [&](auto tag) {
    return launch_kernel("attention::terms", terms<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem);
  });
}

Status launch_query_gradients(const GradientProblem& problem, Stream stream) {
  const LaunchShape shape{problem.by_queries.jobs, 2 * kTermThreads};
  const auto kernel =
      problem.dtype == DType::kFloat16 ? query_gradients<Half> : query_gradients<BFloat16>;
  return launch_kernel("attention::query_gradients", kernel, shape.starting_early(), stream,
                       problem);
}

}  // namespace warpsmith::attention
