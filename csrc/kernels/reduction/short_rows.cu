// Step 4, for aligned rows of a few vectors.
//
// A lane takes one vector of a row, so a warp reads several whole rows at once. One vector is too
// little to have in flight, and each team takes four rows together.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/reduction/packs.cuh"
#include "kernels/reduction/results.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

// The rows are evenly spaced.
template <class T, class Reducer>
__global__ void __launch_bounds__(kRowThreads)
    short_rows(const __grid_constant__ Problem problem, RowTeam team) {
  using Local = Nearby<Reducer>;
  constexpr int N = kVectorWidth<T>;
  const int64_t pitch = problem.row_start.outer_stride;
  const int spacing = team.per_block();
  const int64_t first = int64_t{blockIdx.x} * spacing * kShortRowsPerTeam + team.in_block();
  const int left = smaller<int64_t>(problem.rows - first, spacing * kShortRowsPerTeam);
  const int position = team.member() * N;
  const T* data = static_cast<const T*>(problem.input.data) + first * pitch + position;
  ptx::await_previous_grid();

  Pack<T> packs[kShortRowsPerTeam];
#pragma unroll
  for (int i = 0; i < kShortRowsPerTeam; ++i, data += spacing * pitch) {
    packs[i] = padding<Local, T>();
    if (i * spacing < left && position < problem.length) packs[i] = stream_pack(data);
  }
  typename Local::State states[kShortRowsPerTeam];
#pragma unroll
  for (int i = 0; i < kShortRowsPerTeam; ++i) {
    states[i] = push_pack<Local>(Local::identity(), packs[i], position);
  }
  warp_reduce_each<Local>(states, team.size);
  // Every lane of a team has all four results, so they share the writing.
  for (int i = team.member(); i < kShortRowsPerTeam && i * spacing < left; i += team.size) {
    const auto state = i < 2 ? (i == 0 ? states[0] : states[1]) : (i == 2 ? states[2] : states[3]);
    write_result_of<T>(problem, first + i * spacing, Local::counted_from(0, state));
  }
}

Status launch_short_rows(const Pass& pass, Stream stream) {
  const int rows_per_block = pass.threads / pass.team * kShortRowsPerTeam;
  const LaunchShape shape{ceil_div(pass.problem.rows, rows_per_block), pass.threads};
  return dispatch(pass, [&](auto element, auto reducer) {
    return launch_kernel("reduction::short_rows", short_rows<decltype(element), decltype(reducer)>,
                         shape.starting_early(), stream, pass.problem, RowTeam{pass.team});
  });
}

}  // namespace warpsmith::reduction
