// For matrices with one short side, such as the three channels of an image: planes to interleaved
// pixels, or back.
//
// A square tile would be nearly empty, so the tile has the whole short side. Interleaved, it is one
// contiguous range and moves as vectors. As planes, a warp takes a stretch of one plane at a time.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/tile.cuh"

namespace warpsmith::transpose {

constexpr int kPerLane = kNarrowStretch / kWarpSize;

// Calls visit(plane, this lane's first position in the stretch).
template <class Visit>
WS_DEVICE void for_each_stretch(int planes, int length, Visit visit) {
  const int stretches = planes * ((length + kNarrowStretch - 1) / kNarrowStretch);
  for (unsigned i = threadIdx.x / kWarpSize; i < stretches; i += kThreads / kWarpSize) {
    visit(i % planes, i / planes * kNarrowStretch + threadIdx.x % kWarpSize);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) to_planes(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  ptx::await_previous_grid();
  const T* staged = stage_in(dynamic_shared<char>(), &tile.input(0, 0), tile.rows * tile.columns);
  finish_staging();
  for_each_stretch(tile.columns, tile.rows, [&](int plane, int first) {
    const T* from = staged + first * tile.columns + plane;
    T* to = &tile.output(first, plane);
#pragma unroll
    for (int i = 0; i < kNarrowStretch; i += kWarpSize) {
      if (first + i < tile.rows) to[i] = from[i * tile.columns];
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) from_planes(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  T* staged = staged_like(dynamic_shared<char>(), &tile.output(0, 0));
  ptx::await_previous_grid();
  for_each_stretch(tile.rows, tile.columns, [&](int plane, int first) {
    const T* from = &tile.input(plane, first);
    T loaded[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (first + i * kWarpSize < tile.columns) loaded[i] = from[i * kWarpSize];
    }
    // The buffer has room for a whole tile, so the end needs no check.
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      staged[(first + i * kWarpSize) * tile.rows + plane] = loaded[i];
  });
  __syncthreads();
  stage_out(&tile.output(0, 0), staged, tile.rows * tile.columns);
}

Status launch_narrow(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const int tile_bytes = problem.tile_rows * problem.tile_columns * size_of(plan.dtype);
  const LaunchShape shape{problem.tiles(), kThreads, tile_bytes + kVectorBytes};
  return dispatch_bits(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const bool interleaves = problem.tile_rows < problem.tile_columns;
    return launch_kernel(interleaves ? "transpose::from_planes" : "transpose::to_planes",
                         interleaves ? from_planes<T> : to_planes<T>, shape.starting_early(),
                         stream, problem);
  });
}

}  // namespace warpsmith::transpose
