// For 1 to 16 rows, as in decoding: the work is reading b once, so memory bounds it.
//
// A block takes 16 rows of b ([N, K]) and its warps share their length. The operands swap places: b
// fills the tensor cores' 16 rows, and a's few rows their 8 columns. A sum does not care in which
// order K comes, so a lane loads 16 adjacent bytes of both operands straight into its fragments.
// While the previous kernel still runs, the block asks L2 for the start of its rows.
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

// A warp's sums, [row of a][row of b].
using WarpSums = float[kStreamingRows][16];

// Both kinds of sums: four lanes share one row of each half of b, and take 16 bytes of it in turn.
// read(pointer) is the vector at this lane's K in the row that starts there.
template <class T, int Rows>
struct TensorCoreSums {
  float sums[Rows / 8][4] = {};

  template <class Read>
  WS_DEVICE void add(const Pack<T> (&b)[2], const Matrix<T>& a, Read read) {
#pragma unroll
    for (int group = 0; group < Rows / 8; ++group) {
      const int row = smaller<int>(8 * group + threadIdx.x % kWarpSize / 4, a.rows - 1);
      const Pack<T> x = read(a.address(row, 0));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t weights[4] = {b[0].words[i], b[1].words[i], b[0].words[i + 1],
                                     b[1].words[i + 1]};
        ptx::mma<T>(sums[group], weights, x.words[i], x.words[i + 1]);
      }
    }
  }

  WS_DEVICE void write(WarpSums& target) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < Rows / 2; ++i)
      target[i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = sums[i / 4][i % 4];
  }
};

// For float32, and for GPUs before Ampere.
template <class T, int Rows>
struct ScalarSums {
  float sums[Rows][2] = {};

  template <class Read>
  WS_DEVICE void add(const Pack<T> (&b)[2], const Matrix<T>& a, Read read) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Pack<T> x = read(a.address(smaller(row, a.rows - 1), 0));
#pragma unroll
      for (int i = 0; i < 2 * kVectorWidth<T>; ++i)
        sums[row][i % 2] += to_float(x[i / 2]) * to_float(b[i % 2][i / 2]);
    }
  }

  WS_DEVICE void write(WarpSums& target) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i) {
      float sum = sums[i / 2][i % 2];
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      if (lane % 4 == 0) target[i / 2][i % 2 * 8 + lane / 4] = sum;
    }
  }
};

template <class T, int Rows>
__global__ void __launch_bounds__(kMostStreamingWarps* kWarpSize)
    streaming(const __grid_constant__ Problem problem, int prefetch_bytes) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kInFlight = 4;
  constexpr int kDepth = kInFlight * 4 * N;
#if __CUDA_ARCH__ >= 800
  std::conditional_t<sizeof(T) == 2, TensorCoreSums<T, larger(Rows, 8)>, ScalarSums<T, Rows>> sums;
#else
  ScalarSums<T, Rows> sums;
#endif
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job, job.first_step * kDepth);
  const int length = smaller(job.steps * kDepth, panels.a.depth);
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // A lane past b's last row reads that one again, and its sums are dropped.
  const T* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    rows[half] = panels.b[half].address(smaller(lane / 4, panels.b[half].rows - 1), 0);

  const int ahead = smaller<int>(length, prefetch_bytes / sizeof(T));
  for (int k = (4 * warp + lane % 4) * 8 * N; k < ahead; k += 4 * warps * 8 * N) {
    ptx::prefetch_to_l2(rows[0] + k);
    ptx::prefetch_to_l2(rows[1] + k);
  }
  ptx::await_previous_grid();

  const auto step = [&](int first, auto is_inside) {
    Pack<T> b[kInFlight][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const int k = first + i / 2 * 4 * N;
      if (is_inside(k)) b[i / 2][i % 2] = stream_pack(rows[i % 2] + k);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * 4 * N;
      sums.add(b[i], panels.a,
               [&](const T* row) { return is_inside(k) ? load_pack<N>(row + k) : Pack<T>{}; });
    }
  };
  int start = warp * kDepth;
#pragma unroll 1
  for (; start + kDepth <= length; start += warps * kDepth)
    step(start + lane % 4 * N, [](int) { return true; });
  if (start < length) step(start + lane % 4 * N, [&](int k) { return k < length; });

  WarpSums* of_warp = dynamic_shared<WarpSums>();
  sums.write(of_warp[warp]);
  __syncthreads();
  for (int place = threadIdx.x; place < 8 * problem.m; place += blockDim.x) {
    float totals[2] = {};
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
    constexpr int kFew = sizeof(T) == 2 ? 8 : 2;
    const int rows = plan.problem.m;
    const auto kernel = rows <= kFew ? streaming<T, kFew>
                        : rows <= 8  ? streaming<T, 8>
                                     : streaming<T, kStreamingRows>;
    return launch_kernel("matmul::streaming", kernel, shape.starting_early(), stream, plan.problem,
                         plan.prefetch_bytes);
  });
}

}  // namespace warpsmith::matmul
