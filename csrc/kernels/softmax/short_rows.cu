// Step 3 for aligned rows of a few vectors.
//
// A lane takes one vector of a row, so a warp moves several whole rows, and whole sectors, at once.
// With so little to a row, finding it would be most of the work: the rows are evenly spaced, and
// each team takes two.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/packed_row.cuh"

namespace warpsmith::softmax {

constexpr int kRowsPerTeam = 2;

template <class Program>
__global__ void __launch_bounds__(kMaxThreads)
    short_rows(const __grid_constant__ Problem problem, int team_bits) {
  using In = typename Program::In;
  using Out = typename Program::Out;
  constexpr int N = Program::kPackWidth;
  const int team = 1 << team_bits;
  const int spacing = blockDim.x >> team_bits;
  const int position = (threadIdx.x & (team - 1)) * N;
  const int64_t first = int64_t{blockIdx.x} * (spacing * kRowsPerTeam) + (threadIdx.x >> team_bits);
  const auto is_live = [&](int i) {
    return position < problem.width && first + i * spacing < problem.rows;
  };
  ptx::await_previous_grid();

  Held<Program, 1> held[kRowsPerTeam];
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
#pragma unroll
    for (int input = 0; input < Program::kInputs; ++input) {
      const RowSource& source = problem.inputs[input];
      const In* row = static_cast<const In*>(source.data) + (first + i * spacing) * source.row_gap;
      held[i].packs[input][0] = held[i].padding();
      if (is_live(i)) held[i].packs[input][0] = load_pack<N>(row + position);
    }
  }
  typename Program::State states[kRowsPerTeam];
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) states[i] = held[i].push(Program::Reducer::identity());
  warp_reduce_each<typename Program::Reducer>(states, team);
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
    Out* row = static_cast<Out*>(problem.output) + (first + i * spacing) * problem.width;
    if (is_live(i)) store_pack(row + position, held[i].mapped(0, typename Program::Map(states[i])));
  }
}

Status launch_short_rows(const Plan& plan, Stream stream) {
  const int rows_per_block = plan.threads / plan.team * kRowsPerTeam;
  const LaunchShape shape{ceil_div(plan.problem.rows, rows_per_block), plan.threads};
  return dispatch(plan, [&](auto program) {
    return launch_kernel("softmax::short_rows", short_rows<decltype(program)>,
                         shape.starting_early(), stream, plan.problem, __builtin_ctz(plan.team));
  });
}

}  // namespace warpsmith::softmax
