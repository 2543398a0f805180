// Step 4, along rows: 16-byte vectors, several in flight, and no atomics.
//
// A team of 4 to 512 threads takes a row, or a piece of one if rows are few. Each thread reduces
// its vectors in registers, the team merges by shuffles, and pieces are merged by a second kernel.
// Every order is fixed, so the bits repeat. Memory bandwidth bounds it.
#include "core/peel.h"
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/strided_read.cuh"
#include "kernels/reduction/packs.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// Two vectors from each of an SM's threads keep memory busy. Four measured up to 5% slower on an
// H200, and cost registers.
constexpr int kInFlight = 2;

// One thread's vectors from position `first` to `end`. address_of(position) finds each.
template <class T, class Reducer, class AddressOf>
WS_DEVICE auto reduce_packs(int first, int end, RowTeam team, AddressOf address_of) {
  const int spacing = team.size * kVectorWidth<T>;
  auto state = Reducer::identity();
#pragma unroll 1
  for (; first < end; first += kInFlight * spacing) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      packs[i] = padding<Reducer, T>();
      if (i == 0 || first + i * spacing < end)
        packs[i] = stream_pack(address_of(first + i * spacing));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      state = push_pack<Reducer>(state, packs[i], first + i * spacing);
    }
  }
  return state;
}

// Each kind of row reduces one thread's share of a piece, with positions counted from its start.
struct Contiguous {
  static constexpr int kRegisters = 32;  // the most at which an SM still holds all its threads

  template <class T, class Reducer>
  static WS_DEVICE auto reduce(const Problem& problem, int64_t origin, int64_t start, int length,
                               RowTeam team) {
    constexpr int N = kVectorWidth<T>;
    const T* data = static_cast<const T*>(problem.input.data) + origin + start;
    const Peel<N> peel(data, length);

    // A row's few edges are loaded first and used last, so that they add no wait of their own.
    const bool has_edge = team.member() < peel.edges;
    const T edge = has_edge ? data[peel.edge_position(team.member())] : T();

    const auto state =
        reduce_packs<T, Reducer>(peel.pack_position(team.member()), peel.pack_position(peel.packs),
                                 team, [&](int position) { return data + position; });
    if (!has_edge) return state;
    const int position = peel.edge_position(team.member());
    return Reducer::merge(state, Reducer::push(Reducer::identity(), to_float(edge), position));
  }
};

// For evenly spaced runs, in rows shorter than kShortPositions.
struct AlignedRuns {
  static constexpr int kRegisters = 32;

  template <class T, class Reducer>
  static WS_DEVICE auto reduce(const Problem& problem, int64_t origin, int64_t start, int length,
                               RowTeam team) {
    constexpr int N = kVectorWidth<T>;
    const T* data = static_cast<const T*>(problem.input.data) + origin;
    const RunIndexer& index = problem.input.index;
    return reduce_packs<T, Reducer>(team.member() * N, length, team, [&](int position) {
      const auto [run, place] = index.run.divide_as(static_cast<uint32_t>(start + position));
      return data + (run * index.runs.outer_stride + place);
    });
  }
};

struct Strided {
  static constexpr int kRegisters = 64;

  template <class T, class Reducer>
  static WS_DEVICE auto reduce(const Problem& problem, int64_t origin, int64_t start, int length,
                               RowTeam team) {
    constexpr int N = kVectorWidth<T>;
    auto state = Reducer::identity();
    for (int first = team.member() * N; first < length; first += team.size * N) {
      const StridedRead<T> read(problem.input, start + first, problem.length, origin);
      state = push_pack<Reducer>(state, read.get(), first, length - first);
    }
    return state;
  }
};

template <class T, class Reducer, class Row>
__global__ void __maxnreg__(Row::kRegisters)
    rows(const __grid_constant__ Problem problem, RowTeam team, void* partials) {
  const auto [row, piece] = problem.pieces.value() == 1 ? QuotientRemainder{team.in_grid(), 0}
                                                        : problem.pieces.divide(team.in_grid());
  const bool live = row < problem.rows;
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.length - start) : 0;
  const int64_t origin = problem.row_start(row);
  ptx::await_previous_grid();

  using Local = Nearby<Reducer>;
  const auto state =
      team.reduce<Local>(Row::template reduce<T, Local>(problem, origin, start, length, team));
  if (live && team.member() == 0) {
    write_piece(problem, partials, row, piece, Local::counted_from(start, state));
  }
}

Status launch_rows(const Pass& pass, void* partials, Stream stream) {
  const int64_t teams = pass.problem.rows * pass.problem.pieces.value();
  const LaunchShape shape{ceil_div(teams, pass.threads / pass.team), pass.threads};
  return dispatch(pass, [&](auto element, auto reducer) {
    using T = decltype(element);
    using Reducer = decltype(reducer);
    const auto run = [&](const char* name, auto row) {
      return launch_kernel(name, rows<T, Reducer, decltype(row)>, shape.starting_early(), stream,
                           pass.problem, RowTeam{pass.team}, partials);
    };
    if (pass.kernel == Kernel::kRows) return run("reduction::rows", Contiguous{});
    if (pass.kernel == Kernel::kAlignedRuns) return run("reduction::rows (runs)", AlignedRuns{});
    return run("reduction::rows (strided)", Strided{});
  });
}

}  // namespace warpsmith::reduction
