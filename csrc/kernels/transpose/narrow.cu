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

// Calls visit(first plane, this lane's first position) for each stretch of `Together` planes.
template <int Together, class Visit>
WS_DEVICE void for_each_stretch(int planes, int length, Visit visit) {
  constexpr int kLength = kNarrowStretch / Together;
  const int groups = (planes + Together - 1) / Together;
  const int stretches = groups * ((length + kLength - 1) / kLength);
  for (unsigned i = threadIdx.x / kWarpSize; i < stretches; i += kThreads / kWarpSize) {
    visit(i % groups * Together, i / groups * kLength + threadIdx.x % kWarpSize);
  }
}

// Pixels that are one aligned vector each need no shared memory: a thread turns four of them.
template <class T>
__global__ void __launch_bounds__(kThreads)
    vectors_to_planes(const __grid_constant__ Problem problem) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kPixels = kNarrowBytes / kVectorBytes / kThreads;
  const Tile<T> tile(problem);
  const int first = threadIdx.x * kPixels;
  ptx::await_previous_grid();
  if (first >= tile.rows) return;
  Pack<T> pixels[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) pixels[i] = load_pack<N>(&tile.input(first, 0) + i * N);
#pragma unroll
  for (int plane = 0; plane < N; ++plane) {
    T elements[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) elements[i] = pixels[i][plane];
    store_pack(&tile.output(first, plane), Pack<T, kPixels>::of(elements));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) to_planes(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  ptx::await_previous_grid();
  const T* staged = stage_in(dynamic_shared<char>(), &tile.input(0, 0), tile.rows * tile.columns);
  finish_staging();
  for_each_stretch<1>(tile.columns, tile.rows, [&](int plane, int first) {
    const T* from = staged + first * tile.columns + plane;
    T* to = &tile.output(first, plane);
#pragma unroll
    for (int i = 0; i < kNarrowStretch; i += kWarpSize) {
      if (first + i < tile.rows) to[i] = from[i * tile.columns];
    }
  });
}

template <class T, int Together>
__global__ void __launch_bounds__(kThreads) from_planes(const __grid_constant__ Problem problem) {
  const Tile<T> tile(problem);
  T* staged = staged_like(dynamic_shared<char>(), &tile.output(0, 0));
  ptx::await_previous_grid();
  for_each_stretch<Together>(tile.rows, tile.columns, [&](int first_plane, int first) {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int plane = first_plane + i % Together;
        const int position = first + i / Together * kWarpSize;
        if (i % Together == 0 || plane < tile.rows) visit(i, plane, position);
      }
    };
    const T* from = &tile.input(first_plane, first);
    T loaded[kPerLane] = {};
    for_each([&](int i, int plane, int position) {
      if (position >= tile.columns) return;
      loaded[i] = from[(plane - first_plane) * problem.input_row_stride + (position - first)];
    });
    // The buffer has room for a whole tile, so the end needs no check.
    for_each(
        [&](int i, int plane, int position) { staged[position * tile.rows + plane] = loaded[i]; });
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
    const auto run = [&](const char* name, auto kernel) {
      return launch_kernel(name, kernel, shape.starting_early(), stream, problem);
    };
    if (problem.rows < problem.columns) {
      return run("transpose::from_planes", problem.tile_columns % kNarrowStretch == 0
                                               ? from_planes<T, 1>
                                               : from_planes<T, kPlanesTogether>);
    }
    if constexpr (sizeof(T) <= 2) {
      if (plan.vectors_fit && problem.columns == kVectorWidth<T>) {
        return run("transpose::vectors_to_planes", vectors_to_planes<T>);
      }
    }
    return run("transpose::to_planes", to_planes<T>);
  });
}

}  // namespace warpsmith::transpose
