// A warpgroup copies the input to the ring, with each 32 of K in the order that the codes want.
//
// The tensor cores give a lane two adjacent elements of K in each eight, but a lane unpacks fastest
// if it has eight adjacent codes. Other kernels solve that by repacking the weights. Here they stay
// as they are stored, and the input is reordered, since with few tokens it is much smaller.
#pragma once

#include "device/ptx/matrix_move.cuh"
#include "kernels/quantized/fragments.cuh"
#include "kernels/quantized/wgmma_producer.cuh"

namespace warpsmith::quantized {

template <class T, int Tokens>
struct ReorderingProducer : CodeProducer<Tokens, false> {
  using Base = CodeProducer<Tokens, false>;
  static constexpr int kProducerArrivals = 1 + Base::kGroupThreads + 4;
  static constexpr int kProducerRegisters = 64;

  template <class TileScheduler>
  static WS_DEVICE void produce(const WgmmaParams& params, TileScheduler& jobs, Pipeline& pipeline,
                                char* ring, int warp) {
    if (warp < 4) return Base::load_weights(params, jobs, pipeline, ring, warp);
    with_format<T, false>(params.operands.weights, [&](auto format) {
      load_input<decltype(format)>(params, jobs, pipeline, ring, warp - 4);
    });
  }

 private:
  // A warp takes the same 32 or 64 of K in each step, for all tokens. Each quad has one token of
  // eight.
  template <class Format, class TileScheduler>
  static WS_DEVICE void load_input(const WgmmaParams& params, TileScheduler& jobs,
                                   Pipeline& pipeline, char* ring, int warp) {
    constexpr int kDepth = wgmma_depth(Tokens, Format::kBits);
    constexpr int kUnits = kDepth / 4 / 32;
    const matmul::Problem& problem = params.problem;
    const int lane = threadIdx.x % kWarpSize;
    const int own_k = warp * kUnits * 32;
    const auto offset_of = [&](int token, int vector) {
      return (own_k / kChunkDepth * Tokens + token) * kSwizzledLineBytes +
             swizzle(own_k % kChunkDepth / 8 + vector, token) * kVectorBytes;
    };
    Pipeline behind = pipeline;
    for (bool is_first = true; !jobs.empty(); is_first = false) {
      const Job job = jobs.pop();
      const int64_t pitch = problem.a.row_stride;
      const int tokens = problem.n - job.column - lane / 4;
      int k = job.first_step * kDepth + own_k + lane % 4 * 8;
      const T* source = static_cast<const T*>(problem.a.data) + (job.column + lane / 4) * pitch;
      if (is_first) ptx::await_previous_grid();
#pragma unroll 1
      for (int step = 0; step < job.steps + kReorderingLag; ++step, k += kDepth) {
        if (step < job.steps) {
          pipeline.acquire();
          char* stage = ring + pipeline.stage() * params.layout.stage_bytes;
#pragma unroll
          for (int i = 0; i < kUnits * Tokens / 8; ++i) {
            const int token = i / kUnits * 8;
            const int unit = i % kUnits;
            ptx::copy_async_zero_filled(
                stage + token * kSwizzledLineBytes + offset_of(lane / 4, 4 * unit + lane % 4),
                source + token * pitch + k + 32 * unit,
                token < tokens && k + 32 * unit < problem.k ? kVectorBytes : 0);
          }
          pipeline.advance();
        }
        ptx::commit_copies();
        if (step < kReorderingLag) continue;
        ptx::wait_for_copy_groups<kReorderingLag>();
        char* stage = ring + behind.stage() * params.layout.stage_bytes;
        Pack<T> vectors[kUnits * Tokens / 8];
#pragma unroll
        for (int i = 0; i < kUnits * Tokens / 8; ++i) {
          vectors[i] = *reinterpret_cast<const Pack<T>*>(stage + i / kUnits * 8 * kSwizzledLineBytes + offset_of(lane / 4, i % kUnits * 4 + lane % 4));
        }
        // A lane's word j goes to vector j of its token's unit.
#pragma unroll
        for (int i = 0; i < kUnits * Tokens / 8; ++i) {
          ptx::store_matrices(stage + i / kUnits * 8 * kSwizzledLineBytes + offset_of(lane % 8, i % kUnits * 4 + lane / 8),
                              Format::reordered(vectors[i]).words);
        }
        ptx::tma_fence_shared_writes();
        __syncwarp();
        if (lane == 0) ptx::mbarrier_arrive(behind.full_barrier());
        behind.advance();
      }
    }
  }
};

}  // namespace warpsmith::quantized
