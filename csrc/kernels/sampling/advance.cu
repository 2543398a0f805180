// A thread moves one sequence on by a token, and writes down what the next step starts from.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/sampling/sampling.h"

namespace warpsmith::sampling {

inline constexpr int kAdvanceThreads = 128;

__global__ void __launch_bounds__(kAdvanceThreads)
    advance(const __grid_constant__ AdvanceArgs args) {
  const int64_t sequence = thread_in_grid();
  const auto progress = [&](int row) -> int& {
    return args.progress[int64_t{row} * args.sequences + sequence];
  };
  ptx::await_previous_grid();
  if (sequence >= args.sequences) return;
  const int64_t chosen = args.chosen[sequence];
  const int step = progress(kSteps);
  const int position = progress(kLengths);
  bool has_ended = progress(kEnded) != 0;
  // What follows the end is never used, so it runs on the chosen token: padding may be no token.
  args.inputs[sequence] = chosen;
  args.inputs[args.sequences + sequence] = position;

  const int64_t token = has_ended ? args.pad_token : chosen;
  if (step >= 0 && step < args.most_steps)
    args.tokens[int64_t{step} * args.sequences + sequence] = token;
  if (args.seen != nullptr && chosen >= 0 && chosen < args.vocabulary)
    args.seen[sequence * args.vocabulary + chosen] = 1;
  for (int i = 0; i < args.end_tokens.count; ++i)
    has_ended = has_ended || chosen == args.end_tokens.tokens[i];
  const int entry = position / args.page_size;
  const int page = position >= 0 && entry < args.most_pages
                       ? args.pages[sequence * args.most_pages + entry]
                       : -1;
  progress(kSteps) = step + 1;
  progress(kLengths) = position + 1;
  progress(kSlots) = page < 0 ? -1 : page * args.page_size + position % args.page_size;
  progress(kEnded) = has_ended ? 1 : 0;
}

Status launch(const AdvancePlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{ceil_div(plan.args.sequences, kAdvanceThreads), kAdvanceThreads};
  return launch_kernel("sampling::advance", advance, shape.starting_early(), stream, plan.args);
}

}  // namespace warpsmith::sampling
