// For columns that are cut into pieces, whose states lie in the workspace as [piece][column].
#pragma once

#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {

// A few lanes merge each column's pieces, into the place of the first.
template <class Reducer>
__global__ void __launch_bounds__(kColumnThreads)
    merge_column_pieces(void* workspace, int64_t columns, int pieces, RowTeam team) {
  const int64_t column = team.in_grid();
  auto* partials = static_cast<typename Reducer::State*>(workspace) + column;
  ptx::await_previous_grid();
  auto state = Reducer::identity();
#pragma unroll 4
  for (int piece = team.member(); piece < (column < columns ? pieces : 0); piece += team.size) {
    state = Reducer::merge(state, partials[piece * columns]);
  }
  state = team.reduce<Reducer>(state);
  if (column < columns && team.member() == 0) *partials = state;
}

template <class Reducer>
Status launch_merge_column_pieces(int64_t columns, int64_t pieces, void* partials, Stream stream) {
  const int64_t lanes = ceil_power_of_two(ceil_div(pieces, 4));
  const int team = lanes > kWarpSize ? kColumnThreads : static_cast<int>(lanes);
  const LaunchShape shape{ceil_div(columns, kColumnThreads / team), kColumnThreads};
  return launch_kernel("softmax::merge_column_pieces", merge_column_pieces<Reducer>,
                       shape.starting_early(), stream, partials, columns, static_cast<int>(pieces),
                       RowTeam{team});
}

}  // namespace warpsmith::softmax
