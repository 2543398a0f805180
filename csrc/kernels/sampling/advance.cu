// One block reports a step's tokens, and writes down what the next step starts from.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/sampling/sampling.h"

namespace warpsmith::sampling {

inline constexpr int kAdvanceThreads = 256;

__global__ void __launch_bounds__(kAdvanceThreads)
    advance(const __grid_constant__ AdvanceArgs args) {
  ptx::await_previous_grid();
  const unsigned turn = *args.turn;
  for (int row = threadIdx.x; row < args.rows; row += kAdvanceThreads) {
    Draw& draw = args.draws[row];
    const int slot = draw.slot;
    const int64_t token = args.chosen[row];
    if (slot < 0 || slot >= args.slots) continue;
    args.mailbox[turn % args.turns * args.most_rows + row] = {static_cast<int>(token),
                                                              args.log_probs[row]};
    args.latest[slot] = token;
    if (token >= 0 && token < args.vocabulary) args.seen[slot * args.vocabulary + token] = 1;
    if (args.inputs == nullptr) continue;
    ++draw.position;
    args.inputs[row] = token;
    ++args.inputs[args.rows + row];
    for (int i = 0; i < args.place_count; ++i) ++args.places[i * args.rows + row];
  }
  __syncthreads();
  if (threadIdx.x == 0) *args.turn = static_cast<int>((turn + 1) % args.turns);
}

Status launch(const AdvancePlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{1, kAdvanceThreads};
  return launch_kernel("sampling::advance", advance, shape.starting_early(), stream, plan.args);
}

}  // namespace warpsmith::sampling
