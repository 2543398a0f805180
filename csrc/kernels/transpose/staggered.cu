// Step 4 for odd sizes, where every row and every column starts at its own alignment.
//
// Writing part of a 32-byte sector costs far more than writing all of it (131 us against 103 for
// 8191 x 8193 on an H100), so a tile's upper edge is
// not straight: each column starts up to a sector early, on a boundary of the output. The block
// stages its rows, and the few above them, as vectors. A thread then collects one aligned vector of
// the output at a time from shared memory. Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/skewed_tile.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

// Lanes that write one column together: 128 bytes. Two measured 7% slower on an H100.
constexpr int kLanesDown = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) staggered(const __grid_constant__ Problem problem) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kSector = kSectorBytes / sizeof(T);
  const Tile<T> tile(problem);
  // The rows that exist, counted from the tile's corner.
  const int top = tile.is_first_down ? 0 : 1 - kSector;
  const int bottom = tile.rows;
  const T* corner = &tile.input(top, 0);
  const SkewedTile<T> staged(dynamic_shared<char>(), corner, problem.input_row_stride, bottom - top,
                             tile.columns);
  ptx::await_previous_grid();
  staged.read(corner, problem.input_row_stride, Extent<T>(problem.input, problem.input_span));
  finish_staging();

  for (int column = threadIdx.x / kLanesDown; column < tile.columns;
       column += kThreads / kLanesDown) {
    T* output = &tile.output(0, column);
    const int early = past_boundary<kSector>(output);
    const int end = smaller(bottom, problem.tile_rows - early);
#pragma unroll 2
    for (int row = threadIdx.x % kLanesDown * N - early; row < end; row += kLanesDown * N) {
      const T* from = &staged.at(row - top, column);
      if (row >= top && row + N <= bottom) {
        T elements[N];
#pragma unroll
        for (int i = 0; i < N; ++i) elements[i] = from[i * staged.pitch()];
        store_pack(output + row, Pack<T>::of(elements));
      } else {
#pragma unroll 1
        for (int i = larger(0, top - row); i < N && row + i < bottom; ++i) {
          output[row + i] = from[i * staged.pitch()];
        }
      }
    }
  }
}

Status launch_staggered(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const int element_bytes = size_of(plan.dtype);
  const int sector = kSectorBytes / element_bytes;
  const LaunchShape shape{
      problem.tiles(), kThreads,
      skewed_bytes(problem.tile_rows + sector - 1, problem.tile_columns, element_bytes)};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    return launch_kernel("transpose::staggered", staggered<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem);
  });
}

}  // namespace warpsmith::transpose
