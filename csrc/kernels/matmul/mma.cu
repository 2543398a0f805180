// Step 6: tensor cores, through ldmatrix and mma.sync. The path for Ampere and Ada, and for TF32.
//
// The ring of tiles is step 5's. Four warps take 64 x 64 results each, as 4 x 8 tensor-core tiles.
// For every 32 bytes of K, a warp's 8 ldmatrix feed 32 products of 16 x 8.
#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/stages.cuh"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::matmul {

// 16 rows by 32 bytes of K, as four words a lane: the upper and the lower 8 rows of the first 16
// bytes, then of the second. That is one `a` of ptx::mma, or the `b` of two.
template <class T, class Tile>
WS_DEVICE void load_fragment(uint32_t (&words)[4], const Tile& tile, int row, int k) {
  constexpr int N = kVectorWidth<T>;
  const int lane = threadIdx.x % kWarpSize;
  if constexpr (!Tile::kTransposed) {
    ptx::load_matrices<false>(words, tile.at(row + lane % 16, k + lane / 16 * N));
  } else if constexpr (sizeof(T) == 2) {
    ptx::load_matrices<true>(words, tile.at(row + (lane & 8), k + lane / 16 * N + lane % 8));
  } else {
    // ldmatrix can transpose only 16-bit elements.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = __float_as_uint(*tile.at(row + i % 2 * 8 + lane / 4, k + i / 2 * N + lane % 4));
    }
  }
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (uint32_t& word : words) word = ptx::round_to_tf32(word);
  }
}

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 2) mma(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 800
  using T = typename Ring::T;
  const Job job = problem.tiling.job(blockIdx.x);
  const int row = threadIdx.x / kWarpSize / 2 * 64;
  const int column = threadIdx.x / kWarpSize % 2 * 64;

  float sums[4][8][4] = {};
  Ring::template run<2 * kVectorWidth<T>>(problem, job, [&](const auto& a, const auto& b, int k) {
    uint32_t left[4][4];
    uint32_t right[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_fragment<T>(left[i], a, row + 16 * i, k);
      load_fragment<T>(right[i], b, column + 16 * i, k);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        ptx::mma<T>(sums[i][j], left[i], right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
    }
  });

  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      float& target = Ring::Accumulators::at(row + 8 * i + lane / 4, column + 8 * j + lane % 4 * 2);
      reinterpret_cast<float2&>(target) = {pair[0], pair[1]};
    }
  }
  Ring::Accumulators::template finish<T>(problem, job);
#endif
}

template <class T, bool Transposed>
using MmaTile =
    PaddedTile<T, staged_tile(sizeof(T)).rows, staged_tile(sizeof(T)).depth, Transposed>;

Status launch_mma(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return with_layouts(plan.problem, [&](auto a, auto b) {
      using T = typename decltype(tag)::Type;
      using Ring = Stages<MmaTile<T, decltype(a)::value>, decltype(a)::value,
                          MmaTile<T, decltype(b)::value>, decltype(b)::value, 128, 4>;
      return launch_kernel("matmul::mma", mma<Ring>, Ring::shape(plan), stream, plan.problem);
    });
  });
}

}  // namespace warpsmith::matmul
