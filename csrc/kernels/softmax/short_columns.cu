// The columns kernel where they are short and vectors do not fit: the classes of each pixel in an
// image of odd size.
//
// A thread holds whole columns in registers, several if they are very short. The results leave
// through shared memory as aligned vectors. Neighbouring blocks overlap by a sector's worth of
// columns, so that each writes only whole sectors.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/skewed_tile.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/own_row.cuh"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

template <class Program, int Columns>
__global__ void __launch_bounds__(kColumnThreads)
    short_columns(const __grid_constant__ Problem problem, ColumnTiles tiles) {
  using Out = typename Program::Out;
  constexpr int N = kVectorWidth<Out>;
  constexpr int kSector = kSectorBytes / sizeof(Out);
  constexpr int kSpan = Columns * kColumnThreads;
  // The widest tile has so few edges that storing each element directly measured 10 to 17% faster.
  constexpr bool kIsDirect = Columns == kMostShortColumns;
  const int length = problem.width;
  const auto [run_start, place] = tiles[blockIdx.x];
  // Columns count from the block's corner, a sector before its tile. These are the ones that exist.
  const int64_t corner = place - kSector;
  const int begin = place == 0 ? kSector : 0;
  const int end = smaller<int64_t>(tiles.run - corner, kSpan);
  const ScalarRow<Program> run(problem, run_start);
  const SkewedTile<Out> results(dynamic_shared<char>(), run.output + corner, run.output_step,
                                length, kSpan);
  ptx::await_previous_grid();

  OwnRow<Program, kLongestShortColumn / Columns> columns[Columns];
#pragma unroll
  for (int i = 0; i < Columns; ++i) {
    // A thread without a column takes a neighbour's, which spares every load a check.
    const int64_t column =
        corner + smaller<int>(larger<int>(threadIdx.x + i * kColumnThreads, begin), end - 1);
    columns[i].load(length, [&](int input, int position) {
      return (run.inputs[input] + column)[position * run.steps[input]];
    });
  }
#pragma unroll
  for (int i = 0; i < Columns; ++i) {
    const int column = threadIdx.x + i * kColumnThreads;
    if (kIsDirect && (column < kSector || column >= end)) continue;
    Out* top = kIsDirect ? run.output + (corner + column) : &results.at(0, column);
    columns[i].store([&](int position, Out result) {
      top[kIsDirect ? position * run.output_step : position * results.pitch()] = result;
    });
  }
  if (kIsDirect) return;
  __syncthreads();

  constexpr int kSlots = kSpan / N;
  const int offset = threadIdx.x % kSlots * N + kSector;
  if (offset >= kSpan) return;
#pragma unroll 1
  for (int position = threadIdx.x / kSlots; position < length;
       position += kColumnThreads / kSlots) {
    Out* output = run.output + (corner + position * run.output_step);
    const int column = offset - past_boundary<kSector>(output);
    if (column >= begin && column + N <= end) {
      store_pack(output + column, load_pack<N>(&results.at(position, column)));
      continue;
    }
#pragma unroll 1
    for (int i = larger(column, begin); i < smaller(column + N, end); ++i)
      output[i] = results.at(position, i);
  }
}

Status launch_short_columns(const Plan& plan, Stream stream) {
  const ColumnTiles& tiles = plan.columns.cut;
  const int64_t columns = ceil_div(tiles.width, kColumnThreads);
  const LaunchShape shape{tiles.count(plan.problem.rows), plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const auto kernel = columns == 1   ? short_columns<Program, 1>
                        : columns == 2 ? short_columns<Program, 2>
                                       : short_columns<Program, kMostShortColumns>;
    return launch_kernel("softmax::short_columns", kernel, shape.starting_early(), stream,
                         plan.problem, tiles);
  });
}

}  // namespace warpsmith::softmax
