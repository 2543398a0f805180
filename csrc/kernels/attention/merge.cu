// Joins the parts of a sequence whose keys were cut, by the online softmax's own rule.
//
// A block takes one query. Its warps take the parts in turn, and meet in shared memory. Latency
// bounds it, so each warp asks for all of a batch of parts before it uses one. Thousands of
// queries have few parts each. Then a warp takes a query, so that all of them fit the GPU at once.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/part.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

inline constexpr int kMostMergingWarps = 16;

inline constexpr int kManyQueries = 1024;
inline constexpr int kManySamples = 32;

// In one batch. The registers that hold them decide whether all blocks fit the GPU at once.
WS_HOST_DEVICE constexpr int parts_a_warp(int width) {
  return width <= 128 ? 14 : 7;
}

// A sample's first part, and their number.
WS_DEVICE int2 parts_of(const Split& split, int sample) {
  return split.parts != nullptr ? reinterpret_cast<const int2*>(split.parts)[sample]
                                : int2{sample * split.ranges, split.ranges};
}

template <int N>
__global__ void __launch_bounds__(kMostMergingWarps* kWarpSize, 1)
    merge(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
          const __grid_constant__ Split split) {
  constexpr int kPitch = N * kWarpSize + 2;
  __shared__ float of_warp[kMostMergingWarps * kPitch];
  const int sample = blockIdx.x / (problem.heads * problem.queries);
  const int row = blockIdx.x % (problem.heads * problem.queries);
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const Exponents exponents(problem);
  const int64_t pitch = split.partial(problem, warps, 0) - split.partials;
  ptx::admit_next_grid();
  ptx::await_previous_grid();
  const DecodedRows rows(problem, paging, sample);
  if (!rows.has(problem, row)) return;
  const auto [first, parts] = parts_of(split, sample);
  if (parts == 1) return;

  Part<N> part;
  part.template absorb_many<parts_a_warp(N * kWarpSize)>(split.partial(problem, first + warp, row),
                                                         pitch, (parts - warp + warps - 1) / warps,
                                                         exponents);
  part.write(of_warp + warp * kPitch);
  __syncthreads();
  if (warp > 0) return;
  part.absorb(of_warp + kPitch, kPitch, warps - 1, exponents);
  part.finish(problem, sample, row, rows.offset(problem, problem.output, sample, row));
}

template <int N>
__global__ void __launch_bounds__(kMostMergingWarps* kWarpSize, 2)
    merge_many(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
               const __grid_constant__ Split split) {
  const int query = static_cast<int>(thread_in_grid() / kWarpSize);
  const int sample = query / (problem.heads * problem.queries);
  const int row = query % (problem.heads * problem.queries);
  const Exponents exponents(problem);
  const int64_t pitch = split.partial(problem, 1, 0) - split.partials;
  ptx::admit_next_grid();
  ptx::await_previous_grid();
  if (sample >= problem.samples) return;
  const DecodedRows rows(problem, paging, sample);
  if (!rows.has(problem, row)) return;
  const auto [first, parts] = parts_of(split, sample);
  if (parts == 1) return;

  Part<N> part;
  part.template absorb<16 / N>(split.partial(problem, first, row), pitch, parts, exponents);
  part.finish(problem, sample, row, rows.offset(problem, problem.output, sample, row));
}

// A warp joins one query's parts over its own keys, and those over its bundle's.
template <int N>
__global__ void __launch_bounds__(kMostMergingWarps* kWarpSize, 2)
    merge_bundled(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
                  const __grid_constant__ Split split) {
  const int query = static_cast<int>(thread_in_grid() / kWarpSize);
  const int sequence = query / problem.heads;
  const int row = query % problem.heads * problem.queries;
  const int64_t pitch = split.partial(problem, 1, 0) - split.partials;
  ptx::admit_next_grid();
  ptx::await_previous_grid();
  if (sequence >= paging.tokens) return;

  Part<N> part;
  const int place = larger(smaller(sequence - paging.bundles[sequence].first, sequence), 0);
  const int bundle = paging.tokens + sequence - place;
  const int samples = place < DecodedRows(problem, paging, bundle).queries.length ? 2 : 1;
#pragma unroll 1
  for (int i = 0; i < samples; ++i) {
    const auto [first, parts] = parts_of(split, i == 0 ? sequence : bundle);
    part.template absorb<16 / N>(split.partial(problem, first, row + i * place), pitch, parts,
                                 Exponents(problem));
  }
  part.finish(problem, sequence, row, problem.output.offset(0, query % problem.heads, sequence));
}

Status launch_merge(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const auto launch = [&](const LaunchShape& shape, auto for_64, auto for_128, auto for_256) {
    const auto kernel = plan.width == 64 ? for_64 : plan.width == 128 ? for_128 : for_256;
    return launch_kernel("attention::merge", kernel, shape.in_chain(), stream, problem, plan.paging,
                         plan.split);
  };
  const auto a_warp_each = [](int64_t queries) {
    return LaunchShape{ceil_div(queries, kMostMergingWarps), kMostMergingWarps * kWarpSize};
  };
  if (plan.paging.bundles != nullptr) {
    return launch(a_warp_each(int64_t{plan.paging.tokens} * problem.heads), merge_bundled<2>,
                  merge_bundled<4>, merge_bundled<8>);
  }
  if (plan.split.ranges <= 1) return {};
  const int64_t queries = int64_t{problem.samples} * problem.heads * problem.queries;
  if (queries >= kManyQueries && problem.samples >= kManySamples)
    return launch(a_warp_each(queries), merge_many<2>, merge_many<4>, merge_many<8>);
  // About one batch each. Pages may hold uneven sequences, of which a few have most of the parts.
  const double sharers = plan.paging.lengths != nullptr
                             ? larger(std::sqrt(problem.samples) / 2, 1.0)
                             : problem.samples;
  const int parts = plan.split.parts == nullptr ? plan.split.ranges
                                                : static_cast<int>(plan.split.ranges / sharers) + 2;
  const int64_t warps = ceil_div(parts, parts_a_warp(plan.width));
  const LaunchShape shape{queries,
                          static_cast<int>(smaller<int64_t>(warps, kMostMergingWarps)) * kWarpSize};
  return launch(shape, merge<2>, merge<4>, merge<8>);
}

}  // namespace warpsmith::attention
