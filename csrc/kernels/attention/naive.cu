// Step 1: the formula as it is written, in three kernels, with the scores in memory between them.
//
// A thread makes one score, a warp normalises one row, and a thread makes one output. The scores
// grow with the square of the length, and are written twice and read four times.
#include "device/grid.cuh"
#include "device/reducers.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kNaiveThreads = 256;

struct Query {
  int sample;
  int head;
  int token;

  WS_DEVICE Query(const Problem& problem, int64_t row)
      : sample(row / problem.queries / problem.heads),
        head(row / problem.queries % problem.heads),
        token(row % problem.queries) {}
};

__global__ void naive_scores(const __grid_constant__ Problem problem, float* scores) {
  const int key = thread_in_grid() % problem.keys;
  const auto [sample, head, token] = Query(problem, thread_in_grid() / problem.keys);
  if (sample >= problem.samples) return;
  const int64_t left = problem.query.offset(sample, head, token);
  const int64_t right = problem.key.offset(sample, head / problem.group, key);
  float score = 0;
  for (int i = 0; i < problem.query.width; ++i) {
    score += load_as(problem.dtype, problem.query.data, left + i) *
             load_as(problem.dtype, problem.key.data, right + i);
  }
  if (problem.cap > 0) score = problem.cap * tanhf(score / problem.cap);
  const float bias = problem.mask.data ? bias_at(problem.mask, sample, head, token, key) : 0.0F;
  const bool in_reach = key >= token - problem.reach_back && key <= token + problem.reach_ahead;
  scores[thread_in_grid()] =
      in_reach && bias != minus_infinity() ? score * problem.scale + bias : minus_infinity();
}

__global__ void naive_softmax(const __grid_constant__ Problem problem, float* scores) {
  const int64_t row = thread_in_grid() / kWarpSize;
  const Query query(problem, row);
  if (query.sample >= problem.samples) return;
  const Sinks& sinks = problem.sinks;
  const float sink = sinks.data ? load_as(sinks.dtype, sinks.data, query.head) : minus_infinity();
  float* line = scores + row * problem.keys;
  float top = fmaxf(kLowestFloat, sink);
  for (int i = lane(); i < problem.keys; i += kWarpSize) top = fmaxf(top, line[i]);
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    top = fmaxf(top, shuffle_xor(top, distance));
  float sum = 0;
  for (int i = lane(); i < problem.keys; i += kWarpSize) sum += expf(line[i] - top);
  sum = warp_reduce<Sum>(sum) + expf(sink - top);
  for (int i = lane(); i < problem.keys; i += kWarpSize)
    line[i] = sum == 0 ? 0 : expf(line[i] - top) / sum;
  if (problem.statistics == nullptr || lane() > 0) return;
  problem.statistics[2 * row] = sum == 0 ? 0 : top;
  problem.statistics[2 * row + 1] = sum == 0 ? -minus_infinity() : logf(sum);
}

__global__ void naive_outputs(const __grid_constant__ Problem problem, float* weights) {
  const int column = thread_in_grid() % problem.value.width;
  const int64_t row = thread_in_grid() / problem.value.width;
  const auto [sample, head, token] = Query(problem, row);
  if (sample >= problem.samples) return;
  float sum = 0;
  for (int key = 0; key < problem.keys; ++key) {
    const int64_t offset = problem.value.offset(sample, head / problem.group, key) + column;
    sum += weights[row * problem.keys + key] * load_as(problem.dtype, problem.value.data, offset);
  }
  store_as(problem.dtype, problem.output.data, problem.output.offset(sample, head, token) + column,
           sum);
}

Status launch_naive(const Problem& problem, float* scores, Stream stream) {
  const int64_t rows = int64_t{problem.samples} * problem.heads * problem.queries;
  const auto run = [&](const char* name, auto kernel, int threads_a_row) {
    const LaunchShape shape{ceil_div(rows * threads_a_row, kNaiveThreads), kNaiveThreads};
    return launch_kernel(name, kernel, shape, stream, problem, scores);
  };
  WS_RETURN_IF_FAILED(run("attention::naive", naive_scores, problem.keys));
  WS_RETURN_IF_FAILED(run("attention::naive_softmax", naive_softmax, kWarpSize));
  return run("attention::naive_outputs", naive_outputs, problem.value.width);
}

}  // namespace warpsmith::attention
