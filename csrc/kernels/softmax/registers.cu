// Step 3: the row held in registers, so that memory is read once and written once.
//
// A team of 1 to 512 threads takes a row. Each loads up to four vectors at once, keeps them through
// the team's one reduction, and writes its outputs from them. Teams within a warp need no barrier.
// Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/packed_row.cuh"

namespace warpsmith::softmax {

template <class Program, int Packs>
__global__ void __launch_bounds__(kMaxThreads)
    registers(const __grid_constant__ Problem problem, RowTeam team) {
  using Reducer = typename Program::Reducer;
  const PackedRow<Program> row(problem, team.in_grid(), /*piece=*/0, team.member());
  ptx::await_previous_grid();
  const auto held = row.template load<Packs>(team.member(), team.size);
  const auto edge = row.load_edge();

  auto state = held.push(Reducer::identity());
  if (row.has_edge()) state = edge.push(state);
  const typename Program::Map map(team.reduce<Reducer>(state));

  row.store(held, team.member(), team.size, map);
  row.store_edge(edge, map);
}

Status launch_registers(const Plan& plan, Stream stream) {
  const LaunchShape shape{ceil_div(plan.problem.rows, plan.threads / plan.team), plan.threads};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const auto kernel = plan.packs_per_thread == 1   ? registers<Program, 1>
                        : plan.packs_per_thread == 2 ? registers<Program, 2>
                        : plan.packs_per_thread == 3 ? registers<Program, 3>
                                                     : registers<Program, 4>;
    return launch_kernel("softmax::registers", kernel, shape.starting_early(), stream, plan.problem,
                         RowTeam{plan.team});
  });
}

}  // namespace warpsmith::softmax
