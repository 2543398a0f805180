// The columns kernel where they are few and very long, such as a million points in three
// dimensions.
//
// Neighbouring rows do not fill a vector, so the tensor is read as flat, aligned vectors instead. A
// block has a multiple of `inner` threads, and so each place in a thread's vector meets the same
// column at every step. Three launches reduce the pieces, merge their states and map them.
#include "device/unaligned.cuh"
#include "kernels/softmax/held.cuh"
#include "kernels/softmax/merge_column_pieces.cuh"

namespace warpsmith::softmax {

// A block's piece of one slab. Positions count from the vector in which the piece begins.
template <class Program>
struct FlatPiece {
  using In = typename Program::In;
  static constexpr int N = Program::kPackWidth;
  static constexpr int kBatch = 4 / Program::kInputs;

  int64_t slab;
  int64_t piece;
  int64_t origin;
  int begin;
  int end;

  WS_DEVICE FlatPiece(const Problem& problem, int64_t block) {
    const QuotientRemainder split = problem.pieces.divide(block);
    slab = split.quotient;
    piece = split.remainder;
    const int64_t top = piece * problem.piece_length;
    const int64_t first = (slab * problem.width + top) * problem.inner.value();
    begin = first % N;
    origin = first - begin;
    end = begin + smaller(problem.piece_length, problem.width - top) * problem.inner.value();
  }

  static WS_DEVICE int stride() { return blockDim.x * N; }
  WS_DEVICE bool holds(int position, int count) const {
    return position >= begin && position + count <= end;
  }

  // The vectors at `first`, first + stride() and so on, padded outside the piece.
  WS_DEVICE Held<Program, kBatch> load(const Problem& problem, int first) const {
    Held<Program, kBatch> held;
    const bool is_inside = holds(first, (kBatch - 1) * stride() + N);
#pragma unroll
    for (int input = 0; input < Program::kInputs; ++input) {
      const In* data = static_cast<const In*>(problem.inputs[input].data) + origin;
      const Extent<In> own(data + begin, end - begin);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const In* from = data + (first + i * stride());
        if (is_inside || own.holds(from, N)) {
          held.packs[input][i] = load_pack<N>(from);
        } else if (from >= own.end) {
          held.packs[input][i] = held.padding();
        } else {
          held.packs[input][i] = own.template clipped<N>(from, held.padding()[0]);
        }
      }
    }
    return held;
  }
};

template <class Program>
__global__ void __launch_bounds__(kColumnThreads)
    interleaved_reduce(const __grid_constant__ Problem problem, ColumnBlock block,
                       typename Program::State* partials) {
  using Piece = FlatPiece<Program>;
  using Reducer = typename Program::Reducer;
  constexpr int N = Piece::N;
  const Piece own(problem, blockIdx.x);
  ptx::await_previous_grid();

  typename Program::State states[N];
#pragma unroll
  for (auto& state : states) state = Reducer::identity();
  for (int first = threadIdx.x * N; first < own.end; first += Piece::kBatch * own.stride()) {
    own.load(problem, first).push_each(states);
  }
  auto* scratch = dynamic_shared<typename Program::State>();
  column_reduce<Reducer>(states, block, scratch);

  // The first line's vectors hold every column N times.
  const int inner = block.across;
  if (threadIdx.x >= inner) return;
  auto state = Reducer::identity();
  for (int place = threadIdx.x; place < inner * N; place += inner) {
    state = Reducer::merge(state, scratch[place % N * blockDim.x + place / N]);
  }
  const int64_t column = problem.inner.divide(own.origin + threadIdx.x).remainder;
  partials[own.piece * problem.rows + own.slab * inner + column] = state;
}

template <class Program>
__global__ void __launch_bounds__(kColumnThreads)
    interleaved_map(const __grid_constant__ Problem problem, typename Program::State* totals) {
  using Piece = FlatPiece<Program>;
  constexpr int N = Piece::N;
  // Backwards, to meet first what the L2 cache still holds.
  const Piece own(problem, gridDim.x - 1 - blockIdx.x);
  const int inner = problem.inner.value();
  int column = problem.inner.divide(own.origin + threadIdx.x * N).remainder;
  auto* output = static_cast<typename Program::Out*>(problem.output) + own.origin;
  ptx::await_previous_grid();

  typename Program::Map maps[N];
#pragma unroll
  for (auto& map : maps) {
    map = typename Program::Map(totals[own.slab * inner + column]);
    column = column + 1 == inner ? 0 : column + 1;
  }
  for (int first = threadIdx.x * N; first < own.end; first += Piece::kBatch * own.stride()) {
    const auto held = own.load(problem, first);
#pragma unroll
    for (int i = 0; i < Piece::kBatch; ++i) {
      const int position = first + i * own.stride();
      const auto results = held.mapped_each(i, maps);
      if (own.holds(position, N)) {
        store_pack(output + position, results);
      } else if (position < own.end) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
          if (own.holds(position + j, 1)) output[position + j] = results[j];
        }
      }
    }
  }
}

Status launch_interleaved(const Plan& plan, void* workspace, Stream stream) {
  const Problem& problem = plan.problem;
  const int64_t pieces = problem.pieces.value();
  const int64_t blocks = problem.rows / problem.inner.value() * pieces;
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    auto* partials = static_cast<typename Program::State*>(workspace);
    WS_RETURN_IF_FAILED(
        launch_kernel("softmax::interleaved_reduce", interleaved_reduce<Program>,
                      LaunchShape{blocks, plan.threads, plan.shared_bytes}.starting_early(), stream,
                      problem, plan.columns.block, partials));
    WS_RETURN_IF_FAILED(launch_merge_column_pieces<typename Program::Reducer>(problem.rows, pieces,
                                                                              partials, stream));
    return launch_kernel("softmax::interleaved_map", interleaved_map<Program>,
                         LaunchShape{blocks, plan.threads}.starting_early(), stream, problem,
                         partials);
  });
}

}  // namespace warpsmith::softmax
