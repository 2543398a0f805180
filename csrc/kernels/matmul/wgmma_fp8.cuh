// The Hopper kernel's main loop for fp8 operands. A step is 128 of K, in the same lines of 128
// bytes as a 16-bit step has, so the loads do not differ.
//
// The tensor cores add fp8 products with fewer bits than float32 has. So each step starts from
// zero, and its result is scaled and added to the accumulators by the ordinary cores. Meanwhile the
// other warpgroup has the tensor cores.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/matmul/fp8_scales.cuh"
#include "kernels/matmul/wgmma_producer.cuh"

namespace warpsmith::matmul {

template <class S>
struct Fp8Mainloop : TmaProducer<S> {
  static_assert(S::kColumns == 128 && !S::kAlternating);

  template <class Issued>
  static WS_DEVICE void multiply(const WgmmaParams<TensorMaps>& params, const Job& job,
                                 typename S::Accumulators& sums, Pipeline& pipeline,
                                 const char* ring, int warp, Issued /*all_issued*/) {
    constexpr int kSums = S::kColumns / 2;
    const SharedLayout& layout = params.layout;
    const int lane = threadIdx.x % kWarpSize;
    TileScales<S::kBlocks, kWgmmaRows> scales(params.problem, job,
                                              S::group_row(warp) + warp % 4 * kWarpRows + lane / 4);
#pragma unroll
    for (int i = 0; i < S::kBlocks * kSums; ++i) sums[i / kSums][i % kSums] = 0;
    float products[kSums] = {};
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      const char* stage = ring + pipeline.stage() * layout.stage_bytes;
      const TileDescriptor<false> a(stage + S::group_row(warp) * kSwizzledLineBytes);
      const TileDescriptor<false> b(stage + layout.a_bytes);
      scales.begin_step(step + 1 < job.steps);
      pipeline.wait_until_full();
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        ptx::wgmma_fence();
#pragma unroll
        for (int k = 0; k < kWgmmaDepth; k += 16)
          ptx::wgmma_fp8(products, a.at(block * kWgmmaRows, k), b.at(0, k), k > 0);
        ptx::wgmma_commit();
        const float rows[] = {scales.of_row(block, 0), scales.of_row(block, 1)};
        const float halves[] = {scales.of_half(0), scales.of_half(1)};
        ptx::wgmma_wait<0>();
        if (block + 1 == S::kBlocks) pipeline.release(pipeline.stage());
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          const float factor = rows[i / 2 % 2] * halves[2 * i / kSums];
          sums[block][i] = fmaf(ptx::finished(products[i]), factor, sums[block][i]);
        }
      }
      pipeline.advance();
    }
    if (params.problem.scales.by_block) return;
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float scale =
            *scale_of_column(params.problem, job, 2 * i / kSums, 2 * i % kSums + lane % 4 * 2 + j);
#pragma unroll
        for (int row = 0; row < 2 * S::kBlocks; ++row) sums[row / 2][i + row % 2 * 2 + j] *= scale;
      }
    }
  }
};

}  // namespace warpsmith::matmul
