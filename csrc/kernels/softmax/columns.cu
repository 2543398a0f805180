// For a dimension other than the last: a row's elements lie far apart, next to its neighbours'.
//
// A thread owns a vector of neighbouring columns, with one state for each, and lines of threads
// share the length. Where the block's tile fits in shared memory it waits there and is read once.
// Longer columns are read twice; if they are also few, they are cut into pieces, with one launch
// to reduce the pieces and one to map them.
#include "device/block.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/packed_row.cuh"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

enum class Passes { kBoth, kReducePieces, kMapPieces };

struct ColumnLaunch {
  ColumnBlock block;
  Divisor tiles;
  Passes passes;
  bool keep;
  void* partials;  // [piece][row]
};

// One thread's share of N neighbouring columns: `count` of their positions, evenly spaced.
template <class Program, int N>
class ColumnShare {
 public:
  using In = typename Program::In;
  using State = typename Program::State;
  using Stored = Pack<In, N>;
  static constexpr int kInputs = Program::kInputs;
  static constexpr int kBatch = (N == 1 ? 8 : 4) / kInputs;

  WS_DEVICE ColumnShare(const Problem& problem, int64_t row, int64_t first, int spacing, int count)
      : column_(problem, row), count_(count) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      column_.inputs[i] += first * column_.steps[i];
      column_.steps[i] *= spacing;
    }
    column_.output += first * column_.output_step;
    column_.output_step *= spacing;
  }

  // From now on the inputs are read from this thread's own slots in `stored`.
  WS_DEVICE void keep_in(Stored* stored, int slots) {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      Stored* mine = stored + input * slots * blockDim.x + threadIdx.x;
      if constexpr (N > 1) {
        for (int i = 0; i < count_; ++i) ptx::copy_async(mine + i * blockDim.x, at(input, i));
      } else {
        for (int first = 0; first < count_; first += 16) {
          Stored loaded[16];
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            if (first + i < count_) loaded[i] = *at(input, first + i);
          }
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            if (first + i < count_) mine[(first + i) * blockDim.x] = loaded[i];
          }
        }
      }
      column_.inputs[input] = reinterpret_cast<const In*>(mine);
      column_.steps[input] = blockDim.x * N;
    }
    ptx::wait_for_copies();
  }

  WS_DEVICE void push(State (&states)[N]) const {
    for (int first = 0; first < count_; first += kBatch) {
      const auto held = load(first);
      float values[N][kInputs][kBatch];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float across[N];
          widen(held.packs[input][i], across);
#pragma unroll
          for (int column = 0; column < N; ++column) values[column][input][i] = across[column];
        }
      }
#pragma unroll
      for (int column = 0; column < N; ++column) {
        states[column] = Program::push(states[column], values[column]);
      }
    }
  }

  // Backwards, since what was read last is the most likely to be in a cache.
  WS_DEVICE void write(const State (&states)[N]) const {
    typename Program::Map maps[N];
#pragma unroll
    for (int column = 0; column < N; ++column) maps[column] = typename Program::Map(states[column]);
    for (int first = (count_ + kBatch - 1) / kBatch * kBatch - kBatch; first >= 0; first -= kBatch) {
      const auto held = load(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float x[N];
        float y[N];
        widen(held.packs[0][i], x);
        widen(held.packs[kInputs - 1][i], y);
#pragma unroll
        for (int column = 0; column < N; ++column) x[column] = maps[column](x[column], y[column]);
        if (first + i < count_) {
          store_pack(column_.output + (first + i) * column_.output_step,
                     narrow<typename Program::Out>(x));
        }
      }
    }
  }

 private:
  WS_DEVICE const Stored* at(int input, int i) const {
    return reinterpret_cast<const Stored*>(column_.inputs[input] + i * column_.steps[input]);
  }

  WS_DEVICE auto load(int first) const {
    Held<Program, kBatch, N> held;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        held.packs[input][i] = held.padding();
        if (first + i < count_) held.packs[input][i] = *at(input, first + i);
      }
    }
    return held;
  }

  ScalarRow<Program> column_;
  int count_;
};

template <class Program, int N>
__global__ void __launch_bounds__(kMaxThreads)
    columns(const __grid_constant__ Problem problem, const __grid_constant__ ColumnLaunch launch) {
  using Reducer = typename Program::Reducer;
  using State = typename Program::State;
  const ColumnBlock& block = launch.block;
  const bool mapping_pieces = launch.passes == Passes::kMapPieces;
  const auto [piece, tile] =
      launch.tiles.divide(mapping_pieces ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int64_t row = (tile * block.columns() + block.column_of(threadIdx.x)) * N;
  const bool live = row < problem.rows;
  const int line = block.line_of(threadIdx.x);
  const int64_t start = piece * problem.piece_length;
  const int length = live ? smaller(problem.piece_length, problem.width - start) : 0;
  ColumnShare<Program, N> share(problem, row, start + line, block.down,
                                (length - line + block.down - 1) / block.down);
  ptx::await_previous_grid();

  State* scratch = dynamic_shared<State>();
  State* partials = static_cast<State*>(launch.partials) + row;
  State states[N];
#pragma unroll
  for (State& state : states) state = Reducer::identity();
  if (mapping_pieces) {
    for (int other = line; live && other < problem.pieces.value(); other += block.down) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        states[i] = Reducer::merge(states[i], partials[other * problem.rows + i]);
      }
    }
  } else {
    if (launch.keep) {
      char* tile_start = dynamic_shared<char>() + column_scratch_bytes(block, N);
      share.keep_in(reinterpret_cast<Pack<typename Program::In, N>*>(tile_start),
                    (static_cast<int>(problem.width) + block.down - 1) / block.down);
    }
    share.push(states);
  }
  column_reduce<Reducer>(states, block, scratch);

  if (launch.passes != Passes::kReducePieces) {
    share.write(states);
  } else if (live && line == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partials[piece * problem.rows + i] = states[i];
  }
}

Status launch_columns(const Plan& plan, void* partials, Stream stream) {
  const Problem& problem = plan.problem;
  const int width = plan.packed_columns ? pack_width(plan) : 1;
  const int64_t tiles = ceil_div(problem.rows / width, plan.columns.columns());
  const LaunchShape shape{tiles * problem.pieces.value(), plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const auto run = [&](Passes passes) {
      return launch_kernel(
          plan.packed_columns ? "softmax::columns" : "softmax::columns (scalar)",
          plan.packed_columns ? columns<Program, Program::kPackWidth> : columns<Program, 1>,
          shape.starting_early(), stream, problem,
          ColumnLaunch{plan.columns, Divisor(tiles), passes, plan.keep_columns, partials});
    };
    if (problem.pieces.value() == 1) return run(Passes::kBoth);
    WS_RETURN_IF_FAILED(run(Passes::kReducePieces));
    return run(Passes::kMapPieces);
  });
}

}  // namespace warpsmith::softmax
