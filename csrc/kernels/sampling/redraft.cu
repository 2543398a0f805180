// Speculative decoding with no host between two steps. A block takes one sequence: it accepts the
// drafts that were drawn again, looks up the next ones, and moves the step's inputs on.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/sampling/sampling.h"

namespace warpsmith::sampling {

inline constexpr int kRedraftThreads = 512;

// The longest n-gram, of 12, 6, 3 or 2 tokens, that ends both before `end` and before `length`.
WS_DEVICE int shared_ngram(const int* history, int end, int length) {
  int size = 0;
  while (size < smaller(end, 12) && history[end - 1 - size] == history[length - 1 - size]) ++size;
  return size == 12 ? 12 : size >= 6 ? 6 : size >= 3 ? 3 : size == 2 ? 2 : 0;
}

__global__ void __launch_bounds__(kRedraftThreads)
    redraft(const __grid_constant__ RedraftArgs args) {
  __shared__ int known;
  __shared__ unsigned long long best;  // an n-gram's size, and then where it ends
  const int row = blockIdx.x;
  int* history = args.history + row * args.capacity;
  ptx::await_previous_grid();
  const int first = args.starts[row];
  const int count = args.starts[row + 1] - first;
  if (first < 0 || count <= 0 || count > args.tokens - first) return;
  int64_t* inputs = args.inputs + first;
  int64_t* positions = inputs + args.tokens;
  if (positions[0] < 0 || positions[0] + count >= args.capacity) return;

  if (threadIdx.x == 0) {
    const int64_t* chosen = args.chosen + first;
    int length = static_cast<int>(positions[0]) + 1;
    for (int i = 0; i < count && (i == 0 || inputs[i] == chosen[i - 1]); ++i)
      history[length++] = static_cast<int>(chosen[i]);
    known = length;
    best = length - 1;  // without a match, the last token repeats
  }
  __syncthreads();
  const int length = known;
  for (int end = 2 + threadIdx.x; count > 1 && end < length; end += kRedraftThreads) {
    if (const unsigned long long size = shared_ngram(history, end, length))
      atomicMax(&best, size << 32 | end);
  }
  __syncthreads();

  const int end = static_cast<int>(best);
  int* outbox = args.outbox + static_cast<unsigned>(*args.turn) % args.turns * args.most_tokens;
  for (int i = threadIdx.x; i < count; i += kRedraftThreads) {
    // If what followed runs into the end, the text repeats itself.
    const int token = history[i == 0 ? length - 1 : end + (i - 1) % (length - end)];
    const int position = length - 1 + i;
    inputs[i] = outbox[first + i] = token;
    positions[i] = position;
    args.draws[first + i].position = position + 1;
    const int entry = smaller(position / args.page_size, args.entries - 1);
    for (int group = 0; group < args.groups; ++group) {
      const int page = args.pages[(int64_t{group} * args.table_rows + row) * args.entries + entry];
      args.slots[group * args.tokens + first + i] =
          page * args.page_size + position % args.page_size;
    }
  }
  if (threadIdx.x == 0) args.lengths[row] = length - 1 + count;
}

Status launch(const RedraftPlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{plan.args.rows, kRedraftThreads};
  return launch_kernel("sampling::redraft", redraft, shape.starting_early(), stream, plan.args);
}

}  // namespace warpsmith::sampling
