// Before attention with packed queries over pages. It writes the results that no other kernel will:
// zeros for the tokens outside every sequence, and NaN for all if the starts make no sense.
#include "device/fragment.cuh"
#include "device/grid.cuh"
#include "device/numeric.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/problem.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kBlankThreads = 256;
inline constexpr int kMostBlankBlocks = 64;

__global__ void __launch_bounds__(kBlankThreads)
    blanks(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
           int most) {
  ptx::await_previous_grid();
  const int* starts = paging.query_starts;
  const int first = starts[0];
  const int last = starts[problem.samples];
  bool is_bad = first < 0 || last > paging.tokens;
  for (int i = threadIdx.x; i < problem.samples; i += kBlankThreads)
    is_bad = is_bad || starts[i + 1] < starts[i] || starts[i + 1] - starts[i] > most;
  is_bad = __syncthreads_or(is_bad) != 0;

  const int skipped = is_bad ? 0 : last - first;
  const int64_t rows = int64_t{paging.tokens - skipped} * problem.heads;
  for (int64_t row = thread_in_grid() / kWarpSize; row < rows;
       row += gridDim.x * (kBlankThreads / kWarpSize)) {
    const auto blank = static_cast<int>(row / problem.heads);
    const int64_t offset = problem.output.offset(0, static_cast<int>(row % problem.heads),
                                                 blank < first ? blank : blank + skipped);
    for (int i = lane(); i < problem.output.width; i += kWarpSize)
      store_as(problem.dtype, problem.output.data, offset + i, is_bad ? not_a_number() : 0.0F);
  }
}

Status launch_blanks(const PagedPlan& plan, Stream stream) {
  const Paging& paging = plan.few.paging;
  const LaunchShape shape{smaller(paging.tokens, kMostBlankBlocks), kBlankThreads};
  return launch_kernel("attention::blanks", blanks, shape.starting_early(), stream,
                       plan.few.problem, paging, plan.many ? paging.tokens : paging.few);
}

}  // namespace warpsmith::attention
