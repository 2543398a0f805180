// One block checks the starts of packed sequences and lists their tiles, and clears the count of
// jobs taken. Later kernels trust what it wrote, and never read the caller's starts.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kSchedulingThreads = 512;

// With a spare sequence at each end. If the starts are not sound, the last has every token.
struct Boundaries {
  const int* starts;
  int sequences;
  int tokens;
  bool sound;

  WS_DEVICE int operator[](int i) const {
    return i > sequences + 1 ? tokens : i == 0 || !sound ? 0 : starts[i - 1];
  }
  WS_DEVICE Span span(int i) const { return {(*this)[i], (*this)[i + 1] - (*this)[i]}; }
};

__global__ void __launch_bounds__(kSchedulingThreads)
    scheduling(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
               const __grid_constant__ Paging paging) {
  ptx::await_previous_grid();
  if (threadIdx.x == 0 && schedule.taken != nullptr) *schedule.taken = 0;
  if (!problem.is_packed()) return;

  Boundaries queries{problem.query_starts, problem.sequences, problem.queries, true};
  Boundaries keys = paging.lengths != nullptr
                        ? queries
                        : Boundaries{problem.key_starts, problem.sequences, problem.keys, true};
  const int count = problem.sequences + kSpareSequences;
  bool rises = true;
  for (int i = threadIdx.x; i < count; i += kSchedulingThreads)
    rises = rises && queries[i] <= queries[i + 1] && keys[i] <= keys[i + 1];
  queries.sound = keys.sound = __syncthreads_and(rises) != 0;

  const Boundaries own = schedule.rows_are_keys ? keys : queries;
  for (int tile = threadIdx.x; tile < schedule.tiles; tile += kSchedulingThreads) {
    int sequence = 0;
    for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
      const int next = sequence + step;
      if (next < count && first_tile(own[next], next, schedule.rows) <= tile) sequence = next;
    }
    const int row = (tile - first_tile(own[sequence], sequence, schedule.rows)) * schedule.rows;
    Job job{0,
            0,
            row < own.span(sequence).length ? row : -1,
            queries.span(sequence),
            keys.span(sequence),
            sequence,
            !own.sound};
    // A spare sequence attends to nothing, and nothing to it.
    if (sequence == 0 || sequence == count - 1) {
      if (schedule.rows_are_keys) {
        job.queries.length = 0;
      } else {
        job.keys.length = 0;
      }
    }
    if (paging.lengths != nullptr) {
      const bool is_taken = sequence > 0 && sequence < count - 1 && job.queries.length > paging.few;
      const int length = is_taken ? paging.lengths[sequence - 1] : 0;
      job.spoiled = length < 0 || length > problem.keys;
      job.keys = {0, job.spoiled ? 0 : length};
      if (!is_taken) job.row = -1;
    }
    schedule.packed[tile] = job;
  }
}

Status launch_scheduling(const Problem& problem, const Schedule& schedule, const Paging& paging,
                         Stream stream) {
  if (schedule.packed == nullptr && schedule.taken == nullptr) return {};
  const LaunchShape shape{1, problem.is_packed() ? kSchedulingThreads : kWarpSize};
  return launch_kernel("attention::scheduling", scheduling, shape.starting_early(), stream, problem,
                       schedule, paging);
}

}  // namespace warpsmith::attention
