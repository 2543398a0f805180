// Step 4, along rows: 16-byte vectors, several in flight, and no atomics.
//
// A team of 4 to 512 threads takes a row, or a piece of one if rows are few. Each thread reduces
// its vectors in registers, the team merges by shuffles, and pieces are merged by a second kernel.
// Every order is fixed, so the bits repeat. Memory bandwidth bounds it.
#include "core/knob.h"
#include "core/peel.h"
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/strided_read.cuh"
#include "kernels/reduction/packs.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

template <int Mode, class T>
WS_DEVICE Pack<T> load_mode(const T* p) {
  Pack<T> k;
  if (Mode == 0) return load_pack<kVectorWidth<T>>(p);
  if (Mode == 2) return stream_pack(p);
  if (Mode == 3)
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(k.words[0]), "=r"(k.words[1]), "=r"(k.words[2]), "=r"(k.words[3])
                 : "l"(p));
  return k;
}

// One thread's vectors from position `first` to `end`. load(position) gives each.
template <class T, class Reducer, int InFlight, class Load>
WS_DEVICE auto reduce_packs(int first, int end, RowTeam team, Load load) {
  const int spacing = team.size * kVectorWidth<T>;
  auto state = Reducer::identity();
  for (; first < end; first += InFlight * spacing) {
    Pack<T> packs[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      packs[i] = padding<Reducer, T>();
      if (first + i * spacing < end) packs[i] = load(first + i * spacing);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      state = push_pack<Reducer>(state, packs[i], first + i * spacing);
    }
  }
  return state;
}

// Each kind of row reduces one thread's share of a piece, with positions counted from its start.
template <int Fly, int Mode>
struct Contiguous {
  template <class T, class Reducer>
  static WS_DEVICE auto reduce(const Problem& problem, int64_t origin, int64_t start, int length,
                               RowTeam team) {
    constexpr int N = kVectorWidth<T>;
    const T* data = static_cast<const T*>(problem.input.data) + origin + start;
    const Peel<N> peel(data, length);

    // A row's few edges are loaded first and used last, so that they add no wait of their own.
    const bool has_edge = team.member() < peel.edges;
    const T edge = has_edge ? data[peel.edge_position(team.member())] : T();

    const auto state = reduce_packs<T, Reducer, Fly>(
        peel.pack_position(team.member()), peel.pack_position(peel.packs), team,
        [&](int position) { return load_mode<Mode>(data + position); });
    if (!has_edge) return state;
    const int position = peel.edge_position(team.member());
    return Reducer::merge(state, Reducer::push(Reducer::identity(), to_float(edge), position));
  }
};

// For rows shorter than kShortPositions.
struct AlignedRuns {
  template <class T, class Reducer>
  static WS_DEVICE auto reduce(const Problem& problem, int64_t origin, int64_t start, int length,
                               RowTeam team) {
    constexpr int N = kVectorWidth<T>;
    const T* data = static_cast<const T*>(problem.input.data) + origin;
    // Four in flight would leave too few registers for an SM's full count of threads.
    return reduce_packs<T, Reducer, /*InFlight=*/2>(
        team.member() * N, length, team, [&](int position) {
          return load_pack<N>(data +
                              problem.input.index.at(static_cast<uint32_t>(start + position)));
        });
  }
};

struct Strided {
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
__global__ void __launch_bounds__(kMaxThreads)
    rows(const __grid_constant__ Problem problem, RowTeam team, void* partials) {
  ptx::await_previous_grid();
  const auto [row, piece] = problem.pieces.divide(team.in_grid());
  const bool live = row < problem.rows;
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.length - start) : 0;
  using Local = Nearby<Reducer>;
  const auto state = team.reduce<Local>(
      Row::template reduce<T, Local>(problem, problem.row_start(row), start, length, team));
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
    if constexpr (std::is_same_v<Reducer, Sum>) {
      if (knob("mode", 0) == 2) return run("", Contiguous<4, 2>{});
      if (knob("mode", 0) == 3) return run("", Contiguous<4, 3>{});
      if (knob("mode", 0) == 5) return run("", Contiguous<5, 0>{});
      if (knob("mode", 0) == 6) return run("", Contiguous<6, 0>{});
    }
    if (pass.kernel == Kernel::kRows) return run("reduction::rows", Contiguous<4, 0>{});
    if (pass.kernel == Kernel::kAlignedRuns) return run("reduction::rows (runs)", AlignedRuns{});
    return run("reduction::rows (strided)", Strided{});
  });
}

}  // namespace warpsmith::reduction
