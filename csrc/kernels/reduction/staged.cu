// Step 4, for short rows: those of a few elements, or of a length that vectors do not divide.
//
// The block copies many whole rows to shared memory as vectors, without regard to where each
// begins. A thread, or a few lanes, then reduces each row from there, where alignment is free.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/stage.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// Rows shorter than this, but of two elements or more, skip the general loop's overhead.
constexpr int kFewElements = 8;

template <class T, class Reducer>
__global__ void __launch_bounds__(kMaxThreads)
    staged(const __grid_constant__ Problem problem, Slabs slabs, RowTeam team) {
  using Local = Nearby<Reducer>;
  ptx::await_previous_grid();
  const int64_t first_slab = int64_t{blockIdx.x} * slabs.per_block;
  const int count = slabs.in_block(blockIdx.x);
  const T* input = static_cast<const T*>(problem.input.data) + first_slab * slabs.elements();
  const T* tile = stage_in(dynamic_shared<char>(), input, count * slabs.elements());
  finish_staging();

  const int rows = count * slabs.inner;
  if (slabs.inner == 1 && slabs.length >= 2 && slabs.length < kFewElements) {
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      auto state = Local::identity();
#pragma unroll
      for (int position = 0; position < kFewElements - 1; ++position) {
        if (position >= 2 && position >= slabs.length) break;
        state = Local::push(state, to_float(tile[row * slabs.length + position]), position);
      }
      write_result_of<T>(problem, first_slab + row, Local::counted_from(0, state));
    }
    return;
  }
  for (int round = 0; round < rows; round += team.per_block()) {
    const int row = round + team.in_block();
    const T* start = tile + slabs.row_start(row);
    const int length = row < rows ? slabs.length : 0;
    auto state = Local::identity();
#pragma unroll 4
    for (int position = team.member(); position < length; position += team.size) {
      state = Local::push(state, to_float(start[position * slabs.inner]), position);
    }
    state = warp_reduce<Local>(state, team.size);
    if (row < rows && team.member() == 0) {
      write_result_of<T>(problem, first_slab * slabs.inner + row, Local::counted_from(0, state));
    }
  }
}

Status launch_staged(const Pass& pass, Stream stream) {
  const LaunchShape shape{pass.slabs.blocks(), pass.threads,
                          pass.slabs.staging_bytes(size_of(pass.dtype))};
  return dispatch(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::staged", staged<decltype(element), decltype(reducer)>,
                         shape.starting_early(), stream, pass.problem, pass.slabs,
                         RowTeam{pass.team});
  });
}

}  // namespace warpsmith::reduction
