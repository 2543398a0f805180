// The Hopper kernel's main loop for 16-bit operands. wgmma reads both straight from shared memory,
// so a consumer holds nothing but its accumulators.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/wgmma_producer.cuh"

namespace warpsmith::matmul {

// The tensor cores queue only about two products, so they would run dry if a small tile did all
// of a step's bookkeeping at once. The loop does a part of it after each product.
template <class T, class S, bool TransposedA, bool TransposedB, class Issued>
WS_DEVICE void multiply_stages(typename S::Accumulators& sums, Pipeline& pipeline, const char* ring,
                               const SharedLayout& layout, int group_row, int steps,
                               Issued all_issued) {
  const char* stage = ring + pipeline.stage() * layout.stage_bytes;
  TileDescriptor<TransposedA> a(stage + group_row * kSwizzledLineBytes);
  TileDescriptor<TransposedB> b(stage + layout.a_bytes);
  const int stage_lines = layout.stage_bytes / kSwizzledLineBytes;
  int step = 0;
  int last = -1;
  const auto issue = [&](int k) {
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      ptx::wgmma<T, TransposedA, TransposedB>(sums[block], a.at(block * kWgmmaRows, k), b.at(0, k),
                                              step > 0 || k > 0);
    }
  };
  pipeline.wait_until_full();
  // ptxas serialises the products if any path to the last wait could skip the loop.
#pragma unroll 1
  while (true) {
    ptx::wgmma_fence();
    issue(0);
    issue(16);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    pipeline.release(last);
    last = pipeline.stage();
    pipeline.advance();
    const int lines = (pipeline.stage() - last) * stage_lines;
    issue(32);
    const bool is_full = pipeline.is_full();
    issue(48);
    ptx::wgmma_commit();
    a.move(lines);
    b.move(lines);
    if (++step == steps) break;
    if (__builtin_expect(!is_full, 0)) pipeline.wait_until_full();
  }
  all_issued();
  ptx::wgmma_wait<0>();
  pipeline.release(last);
}

template <class T, class S>
struct SharedMainloop : TmaProducer<S> {
  template <class Issued>
  static WS_DEVICE void multiply(const WgmmaParams<TensorMaps>& params, const Job& job,
                                 typename S::Accumulators& sums, Pipeline& pipeline,
                                 const char* ring, int warp, Issued all_issued) {
    with_layouts(params.problem, [&](auto a, auto b) {
      multiply_stages<T, S, decltype(a)::value, decltype(b)::value>(
          sums, pipeline, ring, params.layout, S::group_row(warp), job.steps, all_issued);
    });
  }
};

}  // namespace warpsmith::matmul
