// The Hopper kernel's main loop for fp8 operands. A step is 128 of K, in the same lines of 128
// bytes as a 16-bit step has, so the loads do not differ.
//
// The tensor cores add fp8 products with fewer bits than float32 has. So their sums start from zero
// again after a step or two, and the ordinary cores add them to the accumulators. Meanwhile the
// other warpgroup has the tensor cores.
#pragma once

#include "device/ptx/load.cuh"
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
#pragma unroll
    for (int i = 0; i < S::kBlocks * kSums; ++i) sums[i / kSums][i % kSums] = 0;
    const int row = S::group_row(warp) + warp % 4 * kWarpRows + threadIdx.x % kWarpSize / 4;
    Scaling scales(params.problem, job, row);
    const Steps steps{pipeline, ring, params.layout, S::group_row(warp) * kSwizzledLineBytes};
    if (params.problem.scales.by_block) return multiply_by_block(steps, job, scales, sums);

    ptx::prefetch_to_l2(scale_of_column(params.problem, job, threadIdx.x % 2, threadIdx.x % 64));
    float products[kSums] = {};
#pragma unroll 1
    for (int pair = 0; pair < job.steps / 2; ++pair) add_steps<2>(steps, products, sums);
    if (job.steps % 2 == 1) add_steps<1>(steps, products, sums);
    scale_by_row(params.problem, job, scales, sums);
  }

 private:
  static constexpr int kSums = S::kColumns / 2;
  using Sums = typename S::Accumulators;
  using Scaling = TileScales<S::kBlocks, kWgmmaRows>;

  struct Steps {
    Pipeline& pipeline;
    const char* ring;
    const SharedLayout& layout;
    int own_rows;  // bytes into a stage

    WS_DEVICE int take() const {
      const int stage = pipeline.stage();
      pipeline.wait_until_full();
      pipeline.advance();
      return stage;
    }

    template <int Count>
    WS_DEVICE void issue(float (&products)[kSums], const int (&stages)[Count], int block) const {
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const char* stage = ring + stages[i] * layout.stage_bytes;
        const TileDescriptor<false> a(stage + own_rows);
        const TileDescriptor<false> b(stage + layout.a_bytes);
#pragma unroll
        for (int k = 0; k < kWgmmaDepth; k += 16)
          ptx::wgmma_fp8(products, a.at(block * kWgmmaRows, k), b.at(0, k), i + k > 0);
      }
      ptx::wgmma_commit();
    }
  };

  // A step is prepared while the last products of the one before it run.
  static WS_DEVICE void multiply_by_block(const Steps& steps, const Job& job, Scaling& scales,
                                          Sums& sums) {
    float products[kSums] = {};
    scales.begin_step(job.steps > 1);
    int next = steps.take();
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      const int stages[] = {next};
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        steps.issue(products, stages, block);
        const float rows[] = {scales.of_row(block, 0), scales.of_row(block, 1)};
        const float halves[] = {scales.of_half(0), scales.of_half(1)};
        if (block + 1 == S::kBlocks && step + 1 < job.steps) {
          scales.begin_step(step + 2 < job.steps);
          next = steps.take();
        }
        ptx::wgmma_wait<0>();
        if (block + 1 == S::kBlocks) steps.pipeline.release(stages[0]);
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          const float factor = rows[i / 2 % 2] * halves[2 * i / kSums];
          sums[block][i] = fmaf(ptx::finished(products[i]), factor, sums[block][i]);
        }
      }
    }
  }

  template <int Count>
  static WS_DEVICE void add_steps(const Steps& steps, float (&products)[kSums], Sums& sums) {
    int stages[Count];
#pragma unroll
    for (int& stage : stages) stage = steps.take();
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      steps.issue(products, stages, block);
      ptx::wgmma_wait<0>();
#pragma unroll
      for (const int stage : stages) {
        if (block + 1 == S::kBlocks) steps.pipeline.release(stage);
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[block][i] += ptx::finished(products[i]);
    }
  }

  static WS_DEVICE void scale_by_row(const Problem& problem, const Job& job, Scaling& scales,
                                     Sums& sums) {
    scales.begin_step(false);
    float rows[2 * S::kBlocks];
#pragma unroll
    for (int row = 0; row < 2 * S::kBlocks; ++row) rows[row] = scales.of_row(row / 2, row % 2);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int column = 2 * i % kSums + threadIdx.x % 4 * 2 + j;
        const float scale = *scale_of_column(problem, job, 2 * i / kSums, column);
#pragma unroll
        for (int row = 0; row < 2 * S::kBlocks; ++row) {
          float& sum = sums[row / 2][i + row % 2 * 2 + j];
          sum = sum * rows[row] * scale;
        }
      }
    }
  }
};

}  // namespace warpsmith::matmul
