// Step 4 for odd sizes, where every row and every column starts at its own alignment.
//
// Writing part of a 32-byte sector costs far more than writing all of it, so a tile's upper edge is
// not straight: each column starts up to a sector early, on a boundary of the output. The block
// stages its rows, and the few above them, as vectors. A thread then collects one aligned vector of
// the output at a time from shared memory. Memory bandwidth bounds it.
#include "core/knob.h"
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/skewed_tile.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

template <class T>
__global__ void __launch_bounds__(kThreads)
    staggered(const __grid_constant__ Problem problem, int bits, int kSector) {
  constexpr int N = kVectorWidth<T>;
  const int kLanesDown = 1 << bits;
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

  for (int column = threadIdx.x >> bits; column < tile.columns; column += kThreads >> bits) {
    T* output = &tile.output(0, column);
    const int early = reinterpret_cast<uintptr_t>(output) / sizeof(T) & (kSector - 1);
    const int end = smaller(bottom, problem.tile_rows - early);
#pragma unroll 2
    for (int row = (threadIdx.x & (kLanesDown - 1)) * N - early; row < end; row += kLanesDown * N) {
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
  const int sector = knob("sector", 32) / element_bytes;
  const LaunchShape shape{
      problem.tiles(), kThreads,
      skewed_bytes(problem.tile_rows + sector - 1, problem.tile_columns, element_bytes)};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    return launch_kernel("transpose::staggered", staggered<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem, knob("bits", 2), sector);
  });
}

}  // namespace warpsmith::transpose
