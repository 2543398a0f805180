// The portable kernel as it is put together for quantised weights.
#include "kernels/matmul/mma.cuh"

#include "device/padded_tile.cuh"
#include "kernels/quantized/mma_mainloop.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::quantized {

template <class T, int Tokens>
struct InputCopier : TileCopier<T, Tokens, kChunkDepth, false, kMmaThreads> {
  WS_DEVICE InputCopier(const matmul::Problem& problem, const Job& job)
      : InputCopier::TileCopier(static_cast<const T*>(problem.a.data) +
                                    job.row * problem.a.row_stride + job.first_step * kChunkDepth,
                                problem.a.row_stride, problem.m - job.row,
                                problem.k - job.first_step * kChunkDepth) {}
};

template <class T, int Tokens, bool Transposed>
constexpr auto mma_kernel() {
  return matmul::mma<MmaMainloop<T, Tokens, Transposed, InputCopier<T, Tokens>>,
                     matmul::SplitKScheduler, matmul::SharedEpilogue<T, smaller(Tokens, 64)>>;
}

template <class T>
auto mma_kernel(const Plan& plan) {
  if (plan.weights.transposed) return mma_kernel<T, kMmaManyTokens, true>();
  return plan.tokens == kMmaFewTokens ? mma_kernel<T, kMmaFewTokens, false>()
                                      : mma_kernel<T, kMmaManyTokens, false>();
}

Status launch_mma(const Plan& plan, Stream stream) {
  const matmul::Plan& product = plan.product;
  const LaunchShape shape{product.blocks, kMmaThreads,
                          product.shared.stages * product.shared.stage_bytes};
  const auto kernel =
      product.dtype == DType::kFloat16 ? mma_kernel<Half>(plan) : mma_kernel<BFloat16>(plan);
  return launch_kernel("quantized::mma", kernel, shape.starting_early(), stream, product.problem,
                       plan.weights);
}

}  // namespace warpsmith::quantized
