// Step 6: tensor cores, through ldmatrix and mma.sync. It is the kernel for every GPU but Hopper,
// and for TF32. The ring of stages is step 5's, and mma_mainloop.cuh has the loop that reads it.
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/mma_mainloop.cuh"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::matmul {

template <class T>
struct MmaEpilogue : SharedEpilogue<T, kMmaEpilogueRows> {};

Status launch_mma(const Plan& plan, Stream stream) {
  const MmaShape built = mma_shape(plan.shape);
  const LaunchShape shape{plan.blocks, built.threads(), built.shared_bytes()};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return with_layouts(plan.problem, [&](auto a, auto b) {
      using T = typename decltype(tag)::Type;
      using Mainloop = MmaMainloop<T, decltype(a)::value, decltype(b)::value>;
      return launch_kernel("matmul::mma", mma<Mainloop, SplitKScheduler, MmaEpilogue<T>>,
                           shape.starting_early(), stream, plan.problem, NoOperands());
    });
  });
}

}  // namespace warpsmith::matmul
