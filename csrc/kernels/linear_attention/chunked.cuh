// The chunked kernels in turn. They are written once, over `Products`, which has:
//
//   start<T, Transposed>(sums, left, right, add)           left is in registers
//   start<T, Transposed>(sums, left, first, right, add)    left is a tile, from its column `first`
//   finish<Pending>(sums...)     waits for all but the latest products, and names their results
//   publish()                    a barrier, after which products see what was written to tiles
//   write<Transposed>(tile, down, across, words)           puts one block of a result into a tile
//
// The right operand's lines are the product's columns or, if it is transposed, its depth.
#pragma once

#include "kernels/linear_attention/gradients.cuh"
#include "kernels/linear_attention/launchers.h"
#include "kernels/linear_attention/prepare.cuh"
#include "kernels/linear_attention/scan.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

template <class T, class Products, Pass Which>
Status launch_scan(const char* name, const Problem& problem, int stages, Stream stream) {
  const LaunchShape shape{int64_t{problem.sequences.count} * problem.heads * problem.slabs(),
                          kChunkThreads, stages * stage_bytes(Which != Pass::kReplay)};
  return launch_kernel(name, scan<T, Products, Which>, shape.starting_early(), stream, problem,
                       stages);
}

template <class T, class Products>
Status launch_chunks(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const int64_t chunks = problem.sequences.pieces(kChunk) * problem.heads;
  const LaunchShape each_chunk{plan.is_prepared ? 0 : chunks, kChunkThreads, sizeof(PrepareShared)};
  WS_RETURN_IF_FAILED(launch_kernel("linear_attention::prepare", prepare<T, Products>,
                                    each_chunk.starting_early(), stream, problem));
  if (!plan.is_gradient) {
    return launch_scan<T, Products, Pass::kForward>("linear_attention::scan", problem, plan.stages,
                                                    stream);
  }
  WS_RETURN_IF_FAILED((launch_scan<T, Products, Pass::kReplay>("linear_attention::replay", problem,
                                                               plan.replay_stages, stream)));
  WS_RETURN_IF_FAILED((launch_scan<T, Products, Pass::kReverse>("linear_attention::reverse",
                                                                problem, plan.stages, stream)));
  const LaunchShape each_slice{chunks * problem.slices, kChunkThreads, kGradientBytes};
  return launch_kernel("linear_attention::gradients", gradients<T, Products>,
                       each_slice.starting_early(), stream, problem);
}

template <class Products>
Status launch_with(const Plan& plan, Stream stream) {
  const bool is_half = plan.problem.value.dtype == DType::kFloat16;
  return (is_half ? launch_chunks<Half, Products> : launch_chunks<BFloat16, Products>)(plan,
                                                                                       stream);
}

}  // namespace warpsmith::linear_attention
