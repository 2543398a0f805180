// For copies that need no turning: whole rows change places, or the matrices are tiny.
//
// A thread owns aligned vectors of the output and reads their elements in place, as widely as the
// input's strides allow (StridedRead). Memory bandwidth bounds it where those are vectors too.
#include "device/ptx/dependent_launch.cuh"
#include "device/strided_read.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/launchers.h"

namespace warpsmith::transpose {

constexpr int kGathersInFlight = 2;
constexpr int kGatherThreads = 128;

template <class T, template <class> class Read, class Position>
__global__ void __launch_bounds__(kGatherThreads)
    gather(const __grid_constant__ StridedSource source, T* output, int64_t total) {
  const auto count = static_cast<Position>(total);
  constexpr int kSpacing = kGatherThreads * kVectorWidth<T>;
  const Position start =
      Position{blockIdx.x} * kSpacing * kGathersInFlight + threadIdx.x * kVectorWidth<T>;
  ptx::await_previous_grid();

  Read<T> reads[kGathersInFlight];
#pragma unroll
  for (int i = 0; i < kGathersInFlight; ++i) {
    if (start + i * kSpacing < count) reads[i] = {source, start + i * kSpacing, count};
  }
#pragma unroll
  for (int i = 0; i < kGathersInFlight; ++i) {
    if (start + i * kSpacing < count) {
      store_clipped(output, start + i * kSpacing, count, reads[i].get());
    }
  }
}

Status launch_gather(const Plan& plan, Stream stream) {
  const int width = vector_width(plan.dtype);
  const LaunchShape shape{ceil_div(plan.count, kGatherThreads * kGathersInFlight * width),
                          kGatherThreads};
  const bool fitted = plan.source.fit != VectorFit::kNone && plan.count % width == 0;
  return dispatch_bits(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto kernel = plan.count >= kShortPositions ? gather<T, StridedRead, int64_t>
                        : fitted                      ? gather<T, FittedRead, uint32_t>
                                                      : gather<T, StridedRead, uint32_t>;
    return launch_kernel(fitted ? "transpose::gather (fitted)" : "transpose::gather (strided)",
                         kernel, shape.starting_early(), stream, plan.source,
                         static_cast<T*>(plan.problem.output), plan.count);
  });
}

}  // namespace warpsmith::transpose
