// The columns kernel where neighbouring columns are adjacent, but vectors do not fit them.
//
// Lanes that each stored one element would keep writing parts of sectors, at half the speed. So a
// block moves a tile of columns through shared memory as vectors, a chunk of its length at a time,
// and a thread works on one column there. A column of one chunk is read once; a longer one twice.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/skewed_tile.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

struct TileLaunch {
  ColumnTiles tiles;
  Divisor count;
  Passes passes;
  void* partials;  // [piece][row]
};

// Some positions of a tile's columns, in shared memory.
template <class Program>
class Chunk {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int kInputs = Program::kInputs;
  static constexpr int kBatch = 4;

  WS_DEVICE Chunk(const Problem& problem, const ColumnTiles& tiles, int64_t first, int columns)
      : problem_(problem), tiles_(tiles), corner_(problem, first), columns_(columns) {}

  WS_DEVICE void stage(int64_t position, int length) {
    position_ = position;
    length_ = length;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const RowSource& source = problem_.inputs[i];
      const In* from = corner_.inputs[i] + position * source.step;
      inputs_[i] = {buffer(i), from, source.step, length, columns_};
      inputs_[i].read(from, source.step, Extent<In>(source.data, source.span));
    }
    finish_staging();
  }

  WS_DEVICE auto push(typename Program::State state) const {
    if (threadIdx.x >= columns_) return state;
    const auto push_from = [&](int first, auto& values) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
#pragma unroll
        for (int i = 0; i < sizeof(values[0]) / sizeof(float); ++i) {
          values[input][i] = value(input, first + i);
        }
      }
      state = Program::push(state, values);
    };
    float batch[kInputs][kBatch];
    float one[kInputs][1];
    int first = 0;
#pragma unroll 1
    for (; first + kBatch <= length_; first += kBatch) push_from(first, batch);
#pragma unroll 1
    for (; first < length_; ++first) push_from(first, one);
    return state;
  }

  WS_DEVICE void write(const typename Program::Map& map) const {
    Out* to = corner_.output + position_ * corner_.output_step;
    const SkewedTile<Out> results(buffer(kInputs), to, corner_.output_step, length_, columns_);
    if (threadIdx.x < columns_) {
      // Loads first: the compiler cannot tell that a store leaves the inputs alone.
#pragma unroll 1
      for (int first = 0; first < length_; first += kBatch) {
        float mapped[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int at = smaller(first + i, length_ - 1);
          mapped[i] = map(value(0, at), value(kInputs - 1, at));
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          results.at(smaller(first + i, length_ - 1), threadIdx.x) = from_float<Out>(mapped[i]);
        }
      }
    }
    __syncthreads();
    results.write(to, corner_.output_step);
  }

 private:
  WS_DEVICE char* buffer(int i) const {
    return dynamic_shared<char>() + i * tiles_.buffer_bytes(sizeof(In));
  }
  WS_DEVICE float value(int input, int position) const {
    return to_float(inputs_[input].at(position, threadIdx.x));
  }

  const Problem& problem_;
  const ColumnTiles& tiles_;
  ScalarRow<Program> corner_;
  int columns_;
  SkewedTile<In> inputs_[kInputs];
  int64_t position_;
  int length_;
};

template <class Program>
__global__ void __launch_bounds__(kColumnThreads)
    column_tiles(const __grid_constant__ Problem problem,
                 const __grid_constant__ TileLaunch launch) {
  using State = typename Program::State;
  const ColumnTiles& tiles = launch.tiles;
  const bool reduces = launch.passes != Passes::kMapPieces;
  const auto [piece, tile] = launch.count.divide(reduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const auto [first, columns] = tiles.columns_of(tile);
  const int64_t start = piece * problem.piece_length;
  const int length = smaller(problem.piece_length, problem.width - start);
  Chunk<Program> chunk(problem, tiles, first, columns);
  State* partials = static_cast<State*>(launch.partials) + first + threadIdx.x;
  ptx::await_previous_grid();

  State state = Program::Reducer::identity();
  int top = 0;
  for (; top < length; top += tiles.chunk) {
    if (!reduces) continue;
    chunk.stage(start + top, smaller(tiles.chunk, length - top));
    state = chunk.push(state);
  }
  if (launch.passes == Passes::kReducePieces) {
    if (threadIdx.x < columns) partials[piece * problem.rows] = state;
    return;
  }
  if (!reduces && threadIdx.x < columns) {
#pragma unroll 4
    for (int other = 0; other < problem.pieces.value(); ++other) {
      state = Program::Reducer::merge(state, partials[other * problem.rows]);
    }
  }

  // Backwards: the last chunk is still staged, and those before it are likeliest to be in a cache.
  const typename Program::Map map(state);
  for (bool staged = reduces; (top -= tiles.chunk) >= 0; staged = false) {
    if (!staged) chunk.stage(start + top, smaller(tiles.chunk, length - top));
    chunk.write(map);
  }
}

Status launch_column_tiles(const Plan& plan, void* partials, Stream stream) {
  const Problem& problem = plan.problem;
  const int64_t count = plan.tiles.count(problem.rows);
  const LaunchShape shape{count * problem.pieces.value(), plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    return launch_passes(problem, [&](Passes passes) {
      return launch_kernel("softmax::column_tiles", column_tiles<decltype(program)>,
                           shape.starting_early(), stream, problem,
                           TileLaunch{plan.tiles, Divisor(count), passes, partials});
    });
  });
}

}  // namespace warpsmith::softmax
