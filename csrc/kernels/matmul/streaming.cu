// For 1 to 16 rows, as in decoding: the work is reading b once, so memory bounds it.
//
// A block takes 16 rows of b ([N, K]) and its warps share their length. Each load of a warp is a
// whole 128-byte line from each of four rows; half lines from eight measured 15% slower. Nothing
// passes through shared memory until the warps add up their sums. While the previous kernel still
// runs, the block asks L2 for the start of its rows.
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/mma.cuh"
#include "device/reducers.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

#if __CUDA_ARCH__ >= 800
constexpr bool kHasTensorCores = true;
#else
constexpr bool kHasTensorCores = false;
#endif

// A warp's sums, [row of a][row of b].
using WarpSums = float[kStreamingRows][16];

// In both kinds of sums, lane l has vector l % 8 of a line of b's rows l / 8, l / 8 + 4 and so on.
// read(row) is the same vector of a row of a.
//
// A sum does not care in which order K comes, so those vectors serve as tensor-core fragments as
// they are. The tensor cores then see each half of a line as a row of its own, of b and of a alike.
// Only the products of matching halves count.
template <class T, int Rows>
struct TensorCoreSums {
  float sums[Rows / 4][2][4] = {};

  template <class Read>
  WS_DEVICE void add(const Pack<T> (&b)[4], Read read) {
#pragma unroll
    for (int four = 0; four < Rows / 4; ++four) {
      const Pack<T> a = read(4 * four + threadIdx.x % kWarpSize / 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* upper = b[i % 2 * 2].words + i / 2 * 2;
        const uint32_t* lower = b[i % 2 * 2 + 1].words + i / 2 * 2;
        ptx::mma<T>(sums[four][i % 2], {upper[0], lower[0], upper[1], lower[1]}, a.words[i / 2 * 2],
                    a.words[i / 2 * 2 + 1]);
      }
    }
  }

  WS_DEVICE void write(WarpSums& target) const {
    const int lane = threadIdx.x % kWarpSize;
    const bool is_second_half = (lane & 4) != 0;
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      const float* pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
      const float sum = pair[0] + shuffle_xor(pair[1], 4);
      if (!is_second_half) target[i / 4 * 4 + lane % 4][i % 4 * 4 + lane / 8] = sum;
    }
  }
};

// For float32, and for GPUs before Ampere.
template <class T, int Rows>
struct ScalarSums {
  float sums[Rows][4] = {};

  template <class Read>
  WS_DEVICE void add(const Pack<T> (&b)[4], Read read) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Pack<T> a = read(row);
#pragma unroll
      for (int i = 0; i < 4 * kVectorWidth<T>; ++i)
        sums[row][i % 4] += to_float(a[i / 4]) * to_float(b[i % 4][i / 4]);
    }
  }

  WS_DEVICE void write(WarpSums& target) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 4 * Rows; ++i) {
      const float sum = warp_reduce<Sum>(sums[i / 4][i % 4], 8);
      if (lane % 8 == 0) target[i / 4][i % 4 * 4 + lane / 8] = sum;
    }
  }
};

template <class T, int Rows>
__global__ void __launch_bounds__(kMostStreamingWarps* kWarpSize /
                                      (sizeof(T) == 2 && kHasTensorCores ? 1 : 2),
                                  1)
    streaming(const __grid_constant__ Problem problem, int prefetch_bytes) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kLine = 8 * N;
  constexpr int kStep = kStreamingBytes / sizeof(T);
  constexpr bool kOnTensorCores = sizeof(T) == 2 && kHasTensorCores;
  constexpr int kDepth = kOnTensorCores || Rows < kStreamingRows ? kStep : kLine;
  std::conditional_t<kOnTensorCores, TensorCoreSums<T, Rows>, ScalarSums<T, Rows>> sums;
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job, job.first_step * kStep);
  const int length = smaller(job.steps * kStep, panels.a.depth);
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // A lane past an operand's last row reads that one again, and its sums are dropped.
  const auto row_of = [](const Matrix<T>& matrix, int row) {
    return matrix.address(smaller(row, matrix.rows - 1), 0);
  };
  const T* rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = row_of(panels.b[i / 2], i % 2 * 4 + lane / 8);
  if (threadIdx.x < 16 && prefetch_bytes > 0) {
    const T* row = threadIdx.x < 8 ? row_of(panels.b[0], lane) : row_of(panels.b[1], lane - 8);
    ptx::prefetch_range_to_l2(row, smaller<int>(length, prefetch_bytes / sizeof(T)) * sizeof(T));
  }
  ptx::await_previous_grid();

  // A line's registers are loaded again as soon as it has been used, so some are always in flight.
  Pack<T> lines[kDepth / kLine][4];
  const auto fetch = [&](Pack<T>(&line)[4], int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) line[i] = k < length ? stream_pack(rows[i] + k) : Pack<T>{};
  };
  const int own = lane % 8 * N;
#pragma unroll
  for (int i = 0; i < kDepth / kLine; ++i) fetch(lines[i], warp * kDepth + i * kLine + own);
#pragma unroll 1
  for (int start = warp * kDepth; start < length; start += warps * kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth / kLine; ++i) {
      const int k = start + i * kLine + own;
      sums.add(lines[i], [&](int row) {
        return k < length ? load_pack<N>(row_of(panels.a, row) + k) : Pack<T>{};
      });
      fetch(lines[i], k + warps * kDepth);
    }
  }

  WarpSums* of_warp = dynamic_shared<WarpSums>();
  sums.write(of_warp[warp]);
  __syncthreads();
#pragma unroll 1
  for (int place = threadIdx.x; place < 8 * problem.m; place += blockDim.x) {
    float totals[2] = {};
#pragma unroll 4
    for (int i = 0; i < warps; ++i) {
      totals[0] += of_warp[i][place / 8][place % 8];
      totals[1] += of_warp[i][place / 8][place % 8 + 8];
    }
    finish_strips<T, 1>(problem, job, place / 8, place % 8, {totals[0]}, {totals[1]});
  }
}

Status launch_streaming(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.blocks, plan.warps * kWarpSize,
                          plan.warps * static_cast<int>(sizeof(WarpSums))};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const int rows = plan.problem.m;
    const auto kernel = rows <= 4   ? streaming<T, 4>
                        : rows <= 8 ? streaming<T, 8>
                                    : streaming<T, kStreamingRows>;
    return launch_kernel("matmul::streaming", kernel, shape.starting_early(), stream, plan.problem,
                         plan.prefetch_bytes);
  });
}

}  // namespace warpsmith::matmul
