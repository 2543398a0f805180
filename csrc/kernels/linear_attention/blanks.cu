// After a kernel on packed sequences. It writes zeros for the tokens outside every sequence, and
// NaN for all tokens if the bounds make no sense.
#include "device/grid.cuh"
#include "device/numeric.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/linear_attention/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

inline constexpr int kBlankThreads = 256;
inline constexpr int kMostBlankBlocks = 128;

__global__ void __launch_bounds__(kBlankThreads)
    blanks(const __grid_constant__ Sequences sequences, const __grid_constant__ Results results) {
  ptx::await_previous_grid();
  const int* bounds = sequences.bounds;
  bool is_bad = bounds[0] < 0 || bounds[sequences.count] > sequences.tokens;
  for (int i = threadIdx.x; i < sequences.count; i += kBlankThreads)
    is_bad = is_bad || bounds[i + 1] < bounds[i];
  is_bad = __syncthreads_or(is_bad) != 0;
  const int first = is_bad ? 0 : bounds[0];
  const int covered = is_bad ? 0 : bounds[sequences.count] - first;

#pragma unroll 1
  for (const Heads& result : results.tensors) {
    const int64_t count = (sequences.tokens - covered) * result.token;
    for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) {
      const int64_t offset = i < first * result.token ? i : i + covered * result.token;
      store_as(result.dtype, result.data, offset, is_bad ? not_a_number() : 0.0F);
    }
  }
}

Status launch_blanks(const Sequences& sequences, const Results& results, Stream stream) {
  if (sequences.bounds == nullptr) return {};
  const LaunchShape shape{smaller(sequences.tokens, kMostBlankBlocks), kBlankThreads};
  return launch_kernel("linear_attention::blanks", blanks, shape.starting_early(), stream,
                       sequences, results);
}

}  // namespace warpsmith::linear_attention
