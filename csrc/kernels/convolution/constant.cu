// Step 3: the filter in constant memory, whose cache hands one word to a whole warp and leaves the
// load units to the tile.
//
// A GPU has one copy of a __constant__ variable, so a second stream would overwrite the filter
// under the first one's kernel. Its users therefore take turns, through an event.
#include "kernels/convolution/halo_tile.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/runtime/turns.h"

namespace warpsmith::convolution {

__constant__ uint32_t filter_words[kConstantBytes / sizeof(uint32_t)];

template <class T>
__global__ void __launch_bounds__(kThreads) constant(const __grid_constant__ Problem problem) {
  convolve_halo_tile(problem, reinterpret_cast<const T*>(filter_words));
}

Status launch_constant(const Plan& plan, Stream stream) {
  constexpr const char* kName = "convolution::constant";
  const Problem& problem = plan.problem;
  const auto launch = [&] {
    return dispatch_floating(plan.dtype, [&](auto tag) {
      return launch_kernel(kName, constant<typename decltype(tag)::Type>,
                           {plan.blocks, kThreads, plan.shared_bytes}, stream, problem);
    });
  };
  if (stream.describe != nullptr) return launch();

  static Turns turns;
  return turns.take(kName, stream, [&] {
    const int bytes = problem.output.channels * problem.filter_size() * size_of(plan.dtype);
    WS_RETURN_IF_FAILED(check_cuda(cudaMemcpyToSymbolAsync(filter_words, problem.weight, bytes, 0,
                                                           cudaMemcpyDeviceToDevice, stream.handle),
                                   kName));
    return launch();
  });
}

}  // namespace warpsmith::convolution
