// Step 4, down columns: for rows whose elements lie far apart, but next to their neighbours'.
//
// A thread owns a vector of neighbouring columns and walks down them with one state for each, so
// loads coalesce across the warp and nothing is exchanged until the end. Lines of threads share the
// length and merge through shared memory. Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/unaligned.cuh"
#include "kernels/reduction/packs.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// Each way to read a thread's columns at one position. get() waits for the load.
template <class T, int N>
struct AlignedRead {
  static constexpr int kColumns = N;
  static constexpr bool kShifts = false;
  static constexpr int kInFlight = N == 1 ? 16 : 4;
  Pack<T, N> low;

  WS_DEVICE void read(const T* address, const Extent<T>&) {
    if constexpr (N == 1) {
      low = load_pack<N>(address);
    } else {
      low = stream_pack(address);
    }
  }
  WS_DEVICE Pack<T, N> get() const { return low; }
};

// Threads at the ends of a run read past them, into columns whose results nobody writes.
template <class T>
struct ShiftedRead : Straddle<T> {
  static constexpr int kColumns = kVectorWidth<T>;
  static constexpr bool kShifts = true;
  static constexpr int kInFlight = 4;

  WS_DEVICE void read(const T* address, const Extent<T>& extent) {
    Straddle<T>::operator=(Straddle<T>::within(extent, address));
  }
};

// Takes positions first, first + spacing and so on. next() gives the address of each in turn.
template <class Reducer, class Read, int InFlight, class T, int N, class Next>
WS_DEVICE void walk_down(typename Reducer::State (&states)[N], const Extent<T>& extent, int first,
                         int end, int spacing, Next next) {
  const auto batch = [&](auto is_inside) {
    Read reads[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      const T* address = next();
      reads[i].low = padding<Reducer, T, N>();
      if (is_inside(first + i * spacing)) reads[i].read(address, extent);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      float values[N];
      widen(reads[i].get(), values);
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

// Of a thread's columns, which start at `row`, those from `begin` to `end` are its own to write.
struct Columns {
  int64_t row;
  int begin;
  int end;
};

// Short columns make the output a large share of the traffic, so it too goes out as a vector where
// it has the input's type and order.
template <class T, class Local, class State, int N>
WS_DEVICE void write_pieces(const Problem& problem, void* partials, Columns own, int64_t piece,
                            State (&states)[N]) {
  if constexpr (std::is_same_v<State, float> && N > 1) {
    T* output = static_cast<T*>(problem.output) + own.row;
    if (own.end - own.begin == N && problem.pieces.value() == 1 && problem.plain_output &&
        is_aligned(output, kVectorBytes)) {
#pragma unroll
      for (float& state : states) state = divided<T>(problem, state);
      store_pack(output, narrow<T>(states));
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i >= own.begin && i < own.end)
      write_piece(problem, partials, own.row + i, piece,
                  Local::counted_from(piece * problem.piece_length, states[i]));
  }
}

template <class T, class Reducer, class Read>
__global__ void __launch_bounds__(kMaxThreads)
    columns(const __grid_constant__ Problem problem, ColumnBlock block, ColumnTiles packs,
            Divisor tiles, void* partials) {
  using Local = Nearby<Reducer>;
  constexpr int N = Read::kColumns;
  // Blocks that run together take neighbouring tiles, and so read whole lines of the input.
  const auto [piece, tile] = tiles.divide(blockIdx.x);
  auto [run_start, place] = packs[tile * block.columns() + block.column_of(threadIdx.x)];
  // Shifted threads are aligned with the output, so a run's first may begin before the run does.
  if constexpr (Read::kShifts) place -= run_start % N;
  const int64_t row = run_start + place;
  Columns own{row, 0, N};
  if constexpr (Read::kShifts) {
    own.begin = larger<int64_t>(0, -place);
    own.end = smaller<int64_t>(N, packs.run - place);
  }
  const bool live = run_start < problem.rows && own.end > 0;
  const int line = block.line_of(threadIdx.x);
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.length - start) : 0;
  const T* top =
      static_cast<const T*>(problem.input.data) + problem.row_start(row + own.begin) - own.begin;
  const RunIndexer& index = problem.input.index;
  const Extent<T> extent(problem.input.data, problem.input.span);
  ptx::await_previous_grid();

  typename Local::State states[N];
#pragma unroll
  for (auto& state : states) state = Local::identity();
  int64_t position = start + line - block.down;
  if (index.run.value() == problem.length) {
    const T* address = top + position * index.step;
    const int64_t stride = block.down * index.step;
    walk_down<Local, Read, Read::kInFlight>(states, extent, line, length, block.down,
                                            [&] { return address += stride; });
  } else {
    walk_down<Local, Read, 2>(states, extent, line, length, block.down,
                              [&] { return top + index(position += block.down); });
  }
  column_reduce<Local>(states, block, dynamic_shared<typename Local::State>());
  if (live && line == 0) write_pieces<T, Local>(problem, partials, own, piece, states);
}

Status launch_columns(const Pass& pass, void* partials, Stream stream) {
  return dispatch(pass, [&](auto element, auto reducer) {
    using T = decltype(element);
    using Reducer = decltype(reducer);
    const ColumnTiles& packs = pass.column_packs;
    const int64_t tiles = ceil_div(packs.count(pass.problem.rows), pass.columns.columns());
    const int scratch = pass.threads * packs.width * sizeof(typename Nearby<Reducer>::State);
    const LaunchShape shape{tiles * pass.problem.pieces.value(), pass.threads,
                            pass.columns.down > 1 ? scratch : 0};
    const auto run = [&](const char* name, auto read) {
      return launch_kernel(name, columns<T, Reducer, decltype(read)>, shape.starting_early(),
                           stream, pass.problem, pass.columns, packs, Divisor(tiles), partials);
    };
    if (pass.kernel == Kernel::kColumns) {
      return run("reduction::columns", AlignedRead<T, kVectorWidth<T>>{});
    }
    if (pass.kernel == Kernel::kShiftedColumns) {
      return run("reduction::columns (shifted)", ShiftedRead<T>{});
    }
    return run("reduction::columns (scalar)", AlignedRead<T, 1>{});
  });
}

}  // namespace warpsmith::reduction
