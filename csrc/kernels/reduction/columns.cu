// Step 4, down columns: for rows whose elements lie far apart, but next to their neighbours'.
//
// A thread owns a vector of neighbouring columns and walks down them with one state for each, so
// loads coalesce across the warp and nothing is exchanged until the end. Lines of threads share the
// length and merge through shared memory. Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/reduction/packs.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// Takes positions first, first + spacing and so on. next() gives the address of each in turn.
template <class Reducer, class T, int N, int InFlight, class Next>
WS_DEVICE void walk_down(typename Reducer::State (&states)[N], int first, int end, int spacing,
                         Next next) {
  const auto batch = [&](auto is_inside) {
    Pack<T, N> packs[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      const T* address = next();
      packs[i] = padding<Reducer, T, N>();
      if (is_inside(first + i * spacing)) packs[i] = load_pack<N>(address);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      float values[N];
      widen(packs[i], values);
#pragma unroll
      for (int column = 0; column < N; ++column) {
        states[column] = Reducer::push(states[column], values[column], first + i * spacing);
      }
    }
  };
#pragma unroll 1
  for (; first + (InFlight - 1) * spacing < end; first += InFlight * spacing) {
    batch([](int) { return true; });
  }
  if (first < end) batch([&](int position) { return position < end; });
}

// Short columns make the output a large share of the traffic, so it too goes out as a vector where
// it has the input's type and order.
template <class T, class Local, class State, int N>
WS_DEVICE void write_pieces(const Problem& problem, void* partials, int64_t row, int64_t piece,
                            State (&states)[N]) {
  if constexpr (std::is_same_v<State, float> && N > 1) {
    T* output = static_cast<T*>(problem.output) + row;
    if (problem.pieces.value() == 1 && problem.output_dtype == kDTypeOf<T> &&
        problem.destination.inner_axes == 0 && problem.destination.outer_stride == 1 &&
        is_aligned(output, kVectorBytes)) {
#pragma unroll
      for (float& state : states) state = divided(problem, state);
      store_pack(output, narrow<T>(states));
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    write_piece(problem, partials, row + i, piece,
                Local::counted_from(piece * problem.piece_length, states[i]));
  }
}

template <class T, class Reducer, int N>
__global__ void __launch_bounds__(kMaxThreads)
    columns(const __grid_constant__ Problem problem, ColumnBlock block, Divisor tiles,
            void* partials) {
  using Local = Nearby<Reducer>;
  // Blocks that run together take neighbouring tiles, and so read whole lines of the input.
  const auto [piece, tile] = tiles.divide(blockIdx.x);
  const int64_t row = (tile * block.columns() + block.column_of(threadIdx.x)) * N;
  const int line = block.line_of(threadIdx.x);
  const int64_t start = piece * problem.piece_length;
  const int length = row < problem.rows ? smaller(problem.piece_length, problem.length - start) : 0;
  const T* top = static_cast<const T*>(problem.input.data) + problem.row_start(row);
  const RunIndexer& index = problem.input.index;
  ptx::await_previous_grid();

  typename Local::State states[N];
#pragma unroll
  for (auto& state : states) state = Local::identity();
  int64_t position = start + line - block.down;
  if (index.run.value() == problem.length) {
    const T* address = top + position * index.step;
    const int64_t stride = block.down * index.step;
    walk_down<Local, T, N, (N == 1 ? 16 : 4)>(states, line, length, block.down,
                                              [&] { return address += stride; });
  } else {
    walk_down<Local, T, N, 2>(states, line, length, block.down,
                              [&] { return top + index(position += block.down); });
  }
  column_reduce<Local>(states, block, dynamic_shared<typename Local::State>());
  if (row < problem.rows && line == 0)
    write_pieces<T, Local>(problem, partials, row, piece, states);
}

Status launch_columns(const Pass& pass, void* partials, Stream stream) {
  return dispatch(pass, [&](auto element, auto reducer) {
    using T = decltype(element);
    using Reducer = decltype(reducer);
    const bool packed = pass.kernel == Kernel::kColumns;
    const int width = packed ? kVectorWidth<T> : 1;
    const int64_t tiles = ceil_div(pass.problem.rows / width, pass.columns.columns());
    const int scratch =
        pass.columns.down > 1 ? pass.threads * width * sizeof(typename Nearby<Reducer>::State) : 0;
    const LaunchShape shape{tiles * pass.problem.pieces.value(), pass.threads, scratch};
    return launch_kernel(packed ? "reduction::columns" : "reduction::columns (scalar)",
                         packed ? columns<T, Reducer, kVectorWidth<T>> : columns<T, Reducer, 1>,
                         shape.starting_early(), stream, pass.problem, pass.columns, Divisor(tiles),
                         partials);
  });
}

}  // namespace warpsmith::reduction
