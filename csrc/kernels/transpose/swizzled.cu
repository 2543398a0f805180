// Step 4: 16-byte vectors on both sides, and a swizzle in place of padding.
//
// A thread loads a square of N x N elements as N vectors and turns it in its registers, so narrow
// types stay packed. The block then exchanges whole vectors through shared memory to make the
// stores as long as the loads. Padding would break the vectors' alignment; XOR-ing each vector's
// column with a key from its row avoids every conflict instead. Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/grid.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/squares.h"
#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

template <class T, int N = kVectorWidth<T>>
__global__ void __launch_bounds__(kThreads)
    swizzled(const __grid_constant__ Problem problem, Squares<N> squares) {
  // Small tiles share a block.
  const int bits = squares.down_bits + squares.across_bits;
  const int thread = threadIdx.x & ((1 << bits) - 1);
  Pack<T>* turned = dynamic_shared<Pack<T>>() + (threadIdx.x - thread) * N;
  const Tile<T> tile(problem, thread_in_grid() >> bits);
  ptx::await_previous_grid();

  const int across = squares.across_of(thread);
  const int down = squares.down_of(thread);
  if (tile.contains(down * N, across * N)) {
    Pack<T> square[N];
#pragma unroll
    for (int i = 0; i < N; ++i) square[i] = load_pack<N>(&tile.input(down * N + i, across * N));
#pragma unroll
    for (int j = 0; j < N; ++j) {
      T column[N];
#pragma unroll
      for (int i = 0; i < N; ++i) column[i] = square[i][j];
      turned[squares.place(squares.vector_index(across * N + j, down))] = Pack<T>::of(column);
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int index = thread + (i << bits);
    const int column = index >> squares.down_bits;
    const int row = (index - squares.vector_index(column, 0)) * N;
    if (tile.contains(row, column))
      store_pack(&tile.output(row, column), turned[squares.place(index)]);
  }
}

Status launch_swizzled(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  return dispatch_bits(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int N = kVectorWidth<T>;
    const int down = problem.tile_rows / N;
    const int across = problem.tile_columns / N;
    const int threads = larger(down * across, kThreads / 2);
    const LaunchShape shape{ceil_div(problem.tiles() * down * across, threads), threads,
                            threads * N * kVectorBytes};
    return launch_kernel("transpose::swizzled", swizzled<T>, shape.starting_early(), stream,
                         problem, Squares<N>{log2_of(down), log2_of(across)});
  });
}

}  // namespace warpsmith::transpose
