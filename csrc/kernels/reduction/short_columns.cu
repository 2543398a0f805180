// Step 4, down short columns that vectors do not fit: the channels of an image of odd size.
//
// A thread takes eight columns and needs no other thread. In 16 bits they are adjacent, and each is
// cut from the two aligned vectors around them: single elements would be too many loads. In float32
// they are a block's width apart, so that single loads coalesce.
#include "device/ptx/dependent_launch.cuh"
#include "device/unaligned.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// Adds `length` positions, `step` apart, to each state. read(address) starts the loads of one.
template <class Reducer, int InFlight, class T, int N, class Read>
WS_DEVICE void walk_down(typename Reducer::State (&states)[N], const T* data, int64_t step,
                         int length, Read read) {
#pragma unroll 1
  for (int first = 0; first < length; first += InFlight) {
    decltype(read(data)) loaded[InFlight];
#pragma unroll
    for (int line = 0; line < InFlight; ++line, data += step) {
      if (line == 0 || first + line < length) loaded[line] = read(data);
    }
#pragma unroll
    for (int line = 0; line < InFlight; ++line) {
      if (line > 0 && first + line >= length) break;
      float values[N];
      if constexpr (std::is_same_v<decltype(read(data)), Pack<T, N>>) {
        widen(loaded[line], values);
      } else {
        widen(loaded[line].get(), values);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) states[i] = Reducer::push(states[i], values[i], first + line);
    }
  }
}

template <class T, class Reducer>
__global__ void __launch_bounds__(kShortColumnThreads)
    short_columns(const __grid_constant__ Problem problem, ColumnTiles tiles) {
  using Local = Nearby<Reducer>;
  constexpr int N = kShortColumnsPerThread;
  constexpr bool kAdjacent = N == kVectorWidth<T>;
  constexpr int kGap = kAdjacent ? 1 : kShortColumnThreads;
  const auto [run_start, place] = tiles[blockIdx.x];
  // Tiles are aligned with the output, so that warps write whole sectors. A run's first and last
  // move inwards until they are whole, which spares every access a check. They then write some
  // results a second time, with the same bits.
  const int64_t aligned = larger<int64_t>(0, place - (run_start & (kShortColumnAlignment - 1)));
  const int64_t row =
      run_start + smaller(aligned, tiles.run - tiles.width) + threadIdx.x * (kAdjacent ? N : 1);
  const T* data = static_cast<const T*>(problem.input.data) + problem.row_start(row);
  const Extent<T> extent(problem.input.data, problem.input.span);
  const int length = problem.length;
  ptx::await_previous_grid();

  typename Local::State states[N];
#pragma unroll
  for (auto& state : states) state = Local::identity();
  const int64_t step = problem.input.index.step;
  const auto gather = [](const T* from) { return gather_pack<N>(from, kGap); };
  if constexpr (!kAdjacent) {
    walk_down<Local, 4>(states, data, step, length, gather);
  } else if (Straddle<T>::fits(data, extent) &&
             Straddle<T>::fits(data + (length - 1) * step, extent)) {
    walk_down<Local, 3>(states, data, step, length, [](const T* from) {
      Straddle<T> vectors;
      vectors.load(from);
      return vectors;
    });
  } else {
    walk_down<Local, 1>(states, data, step, length, gather);
  }
  if constexpr (std::is_same_v<typename Local::State, float>) {
    if (problem.plain_output) {
      T* output = static_cast<T*>(problem.output) + row;
#pragma unroll
      for (float& state : states) state = divided<T>(problem, state);
      if (kAdjacent && is_aligned(output, kVectorBytes)) {
        if constexpr (kAdjacent) store_pack(output, narrow<T>(states));
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) output[i * kGap] = from_float<T>(states[i]);
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    write_result(problem, row + i * kGap, Local::counted_from(0, states[i]));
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
