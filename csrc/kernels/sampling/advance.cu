// A block moves one sequence on by a token, and fetches what the next step starts from.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/sampling/sampling.h"

namespace warpsmith::sampling {

inline constexpr int kAdvanceThreads = 1024;

// All ones are NaN in every floating type.
WS_DEVICE void copy_row(const Table& table, int64_t row, uint32_t* rows) {
  const bool exists = row >= 0 && row < table.rows;
  for (int i = threadIdx.x; i < table.width; i += kAdvanceThreads)
    rows[int64_t{blockIdx.x} * table.width + i] = exists ? table.words[row * table.width + i] : ~0U;
}

__global__ void __launch_bounds__(kAdvanceThreads)
    advance(const __grid_constant__ AdvanceArgs args) {
  const int64_t sequence = blockIdx.x;
  const auto progress = [&](int row) -> int& {
    return args.progress[int64_t{row} * args.sequences + sequence];
  };
  ptx::await_previous_grid();
  const int64_t chosen = args.chosen[sequence];
  const int step = progress(kSteps);
  const int position = progress(kLengths);
  bool has_ended = progress(kEnded) != 0;
  __syncthreads();
  // What follows the end is never used, so it runs on the chosen token: padding may have no row.
  copy_row(args.embedding, chosen, args.hidden);
  copy_row(args.all_angles, position, args.angles);
  if (threadIdx.x > 0) return;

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
  return launch_kernel("sampling::advance", advance,
                       LaunchShape{plan.args.sequences, kAdvanceThreads}.starting_early(), stream,
                       plan.args);
}

}  // namespace warpsmith::sampling
