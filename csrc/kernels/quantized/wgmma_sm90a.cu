// The Hopper kernel as it is put together for quantised weights.
#include "kernels/matmul/wgmma.cuh"
#include "kernels/matmul/wgmma_scheduler.cuh"
#include "kernels/quantized/wgmma_epilogue.cuh"
#include "kernels/quantized/wgmma_few_tokens.cuh"

namespace warpsmith::quantized {

template <class T, int Tokens, bool Transposed = false>
constexpr auto wgmma_kernel() {
  using Mainloop = std::conditional_t<Tokens <= kMostFewTokens, FewTokensMainloop<T, Tokens>,
                                      RegisterMainloop<T, Tokens, Transposed>>;
  return matmul::wgmma<Mainloop, matmul::StreamKScheduler<TokenShape<Tokens>>,
                       TokenEpilogue<T, Tokens, Transposed>>;
}

template <class T>
auto wgmma_kernel(const Plan& plan) {
  if (plan.weights.transposed) return wgmma_kernel<T, kWgmmaGradientTokens, true>();
  switch (plan.tokens) {
    case 16:
      return wgmma_kernel<T, 16>();
    case 32:
      return wgmma_kernel<T, 32>();
    case 64:
      return wgmma_kernel<T, 64>();
    case 128:
      return wgmma_kernel<T, 128>();
    default:
      return wgmma_kernel<T, 256>();
  }
}

Status launch_wgmma(const Plan& plan, const WgmmaParams& params, Stream stream) {
  const matmul::Plan& product = plan.product;
  const int shared_bytes = product.shared.stages * product.shared.stage_bytes +
                           kWgmmaConsumerWarps * product.shared.staging_bytes +
                           matmul::kBarrierBytes;
  const LaunchShape shape{product.blocks, kWgmmaThreads, shared_bytes};
  const auto kernel =
      product.dtype == DType::kFloat16 ? wgmma_kernel<Half>(plan) : wgmma_kernel<BFloat16>(plan);
  return launch_kernel("quantized::wgmma", kernel, shape.in_chain(), stream, params);
}

}  // namespace warpsmith::quantized
