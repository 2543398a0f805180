// Step 4, down short columns that vectors do not fit: the channels of an image of odd size.
//
// A thread takes eight columns, a block's width apart, so every load coalesces and eight are in
// flight. It needs no other thread.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

template <class T, class Reducer>
__global__ void __launch_bounds__(kShortColumnThreads)
    short_columns(const __grid_constant__ Problem problem, ColumnTiles tiles) {
  using Local = Nearby<Reducer>;
  constexpr int N = kShortColumnsPerThread;
  const auto [run_start, place] = tiles[blockIdx.x];
  const int left = smaller<int64_t>(tiles.run - place, tiles.width) - threadIdx.x;
  const int64_t row = run_start + place + threadIdx.x;
  const T* data = static_cast<const T*>(problem.input.data) + problem.row_start(row);
  ptx::await_previous_grid();

  typename Local::State states[N];
#pragma unroll
  for (auto& state : states) state = Local::identity();
#pragma unroll 1
  for (int first = 0; first < problem.length; first += 2, data += 2 * problem.input.index.step) {
    T loaded[2][N];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      loaded[i / N][i % N] = from_float<T>(Local::padding());
      if (i % N * kShortColumnThreads < left && first + i / N < problem.length) {
        loaded[i / N][i % N] = data[i / N * problem.input.index.step + i % N * kShortColumnThreads];
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      states[i % N] = Local::push(states[i % N], to_float(loaded[i / N][i % N]), first + i / N);
    }
  }
  if constexpr (std::is_same_v<typename Local::State, float>) {
    if (problem.plain_output) {
      T* output = static_cast<T*>(problem.output) + row;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const T result = from_float<T>(divided(problem, states[i]));
        if (i * kShortColumnThreads < left) output[i * kShortColumnThreads] = result;
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i * kShortColumnThreads >= left) break;
    write_result(problem, row + i * kShortColumnThreads, Local::counted_from(0, states[i]));
  }
}

Status launch_short_columns(const Pass& pass, Stream stream) {
  const LaunchShape shape{pass.column_packs.count(pass.problem.rows), pass.threads};
  return dispatch(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::short_columns",
                         short_columns<decltype(element), decltype(reducer)>,
                         shape.starting_early(), stream, pass.problem, pass.column_packs);
  });
}

}  // namespace warpsmith::reduction
