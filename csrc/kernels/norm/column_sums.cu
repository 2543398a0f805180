// The weight's and the bias's gradients, which are sums down the columns. No sum uses atomics, so
// their order is fixed.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/norm/programs.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::norm {

constexpr int kRowsInFlight = 4;
constexpr int kMergeThreads = 512;

// For rows of any width and strides, at the price of reading them again. A block takes a strip of
// columns, and one part of the rows.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    column_sums(const __grid_constant__ GradientProblem problem, float* partials) {
  __shared__ float2 scratch[kColumnsPerThread * kColumnThreads];
  const ColumnBlock& block = problem.block;
  const int strips = gridDim.x / problem.parts;
  const int part = blockIdx.x / strips;
  const int line = block.line_of(threadIdx.x);
  const int first =
      blockIdx.x % strips * block.across * kColumnsPerThread + block.column_of(threadIdx.x);
  const auto column = [&](int i) { return first + i * block.across; };
  const int rows_a_turn = problem.parts * block.down;
  ptx::await_previous_grid();

  float2 sums[kColumnsPerThread] = {};
  for (int64_t top = part * block.down + line; top < problem.rows;
       top += kRowsInFlight * rows_a_turn) {
    T loaded[kRowsInFlight][2][kColumnsPerThread] = {};
    RowGradient formulas[kRowsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = top + k * rows_a_turn;
      if (row >= problem.rows) break;
      formulas[k] = {problem.statistics[row]};
#pragma unroll
      for (int input = 0; input < 2; ++input) {
        const rows::Source& source = problem.inputs[input];
        const T* start = static_cast<const T*>(source.data) + source.row_start(row);
#pragma unroll
        for (int i = 0; i < kColumnsPerThread; ++i) {
          if (column(i) < problem.width) loaded[k][input][i] = start[column(i) * source.step];
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
#pragma unroll
      for (int i = 0; i < kColumnsPerThread; ++i) {
        const float grad = to_float(loaded[k][0][i]);
        sums[i] = {fmaf(grad, formulas[k].normed(to_float(loaded[k][1][i])), sums[i].x),
                   sums[i].y + grad};
      }
    }
  }
  column_reduce<SumOfPairs>(sums, block, scratch);
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (line > 0 || column(i) >= problem.width) continue;
    partials[problem.partial(part, 0) + column(i)] = sums[i].x;
    partials[problem.partial(part, 1) + column(i)] = sums[i].y;
  }
}

// Even blocks take the weight, and odd ones the bias.
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts(const __grid_constant__ GradientProblem problem, ColumnBlock block,
                const float* partials) {
  __shared__ float scratch[kMergeThreads];
  const int parameter = blockIdx.x % 2;
  const ParameterGradient& gradient = problem.of_parameters[parameter];
  const int64_t column = int64_t{blockIdx.x / 2} * block.columns() + block.column_of(threadIdx.x);
  const int line = block.line_of(threadIdx.x);
  ptx::await_previous_grid();
  if (gradient.data == nullptr) return;

  float sum[1] = {};
#pragma unroll 8
  for (int part = line; column < problem.width && part < problem.parts; part += block.down) {
    sum[0] += partials[problem.partial(part, parameter) + column];
  }
  column_reduce<Sum>(sum, block, scratch);
  if (line == 0 && column < problem.width) store_as(gradient.dtype, gradient.data, column, sum[0]);
}

Status launch_column_sums(const GradientPlan& plan, float* partials, Stream stream) {
  const GradientProblem& problem = plan.problem;
  const int64_t strips = ceil_div(problem.width, problem.block.across * kColumnsPerThread);
  const LaunchShape shape{strips * problem.parts, problem.block.threads()};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("norm::column_sums", column_sums<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem, partials);
  });
}

Status launch_merge_parts(const GradientPlan& plan, const float* partials, Stream stream) {
  const GradientProblem& problem = plan.problem;
  const ColumnBlock block = column_block(kMergeThreads, problem.width, problem.parts, kWarpSize, 8);
  const LaunchShape shape{2 * ceil_div(problem.width, block.columns()), block.threads()};
  return launch_kernel("norm::merge_parts", merge_parts, shape.starting_early(), stream, problem,
                       block, partials);
}

}  // namespace warpsmith::norm
