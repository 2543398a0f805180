// For 1 to 16 rows, as in decoding: the work is reading b once, so memory bounds it.
//
// The blocks share out b's rows ([N, K]) so that every SM has one, and pass them through a ring of
// stages in long runs of K. The operands swap places: a warp gives the tensor cores 16 rows of b,
// and a's few rows are their columns. While the previous kernel still runs, the block asks L2 for
// the start of its rows, so that memory does not rest between two layers.
#include "device/ptx/async_copy.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

// Both kinds of sums take 32 bytes of K at a time, from 16 rows of b and `rows` of a, which are
// `pitch` bytes apart. write(visit) calls visit(row of a, row of b, sum).
template <class T>
struct TensorCoreSums {
  float sums[2][4] = {};

  WS_DEVICE void add(const char* b, const char* a, int pitch, int rows) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t weights[4];
    uint32_t inputs[4];
    ptx::load_matrices<false>(weights, b + lane % 16 * pitch + lane / 16 * kVectorBytes);
    ptx::load_matrices<false>(inputs,
                              a + smaller(lane % 16, rows - 1) * pitch + lane / 16 * kVectorBytes);
    ptx::mma<T>(sums[0], weights, inputs[0], inputs[2]);
    ptx::mma<T>(sums[1], weights, inputs[1], inputs[3]);
  }

  template <class Visit>
  WS_DEVICE void write(Visit visit) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      visit(i / 4 * 8 + lane % 4 * 2 + i % 2, i / 2 % 2 * 8 + lane / 4, sums[i / 4][i % 4]);
  }
};

// For float32, and for GPUs before Ampere. Two lanes share a row of b.
template <class T>
struct ScalarSums {
  float sums[kStreamingRows] = {};

  WS_DEVICE void add(const char* b, const char* a, int pitch, int rows) {
    constexpr int N = kVectorWidth<T>;
    const int lane = threadIdx.x % kWarpSize;
    const auto weights =
        load_pack<N>(reinterpret_cast<const T*>(b + lane % 16 * pitch) + lane / 16 * N);
#pragma unroll
    for (int row = 0; row < kStreamingRows; ++row) {
      if (row >= rows) break;
      const auto inputs = load_pack<N>(reinterpret_cast<const T*>(a + row * pitch) + lane / 16 * N);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[row] += to_float(inputs[i]) * to_float(weights[i]);
    }
  }

  template <class Visit>
  WS_DEVICE void write(Visit visit) const {
#pragma unroll
    for (int row = 0; row < kStreamingRows; ++row) {
      const float sum = sums[row] + shuffle_xor(sums[row], 16);
      if (threadIdx.x % kWarpSize < 16) visit(row, threadIdx.x % 16, sum);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kMostStreamingWarps* kWarpSize, 2)
    streaming(const __grid_constant__ Problem problem, StreamingLayout layout) {
  constexpr int N = kVectorWidth<T>;
#if __CUDA_ARCH__ >= 800
  std::conditional_t<sizeof(T) == 2, TensorCoreSums<T>, ScalarSums<T>> sums;
#else
  ScalarSums<T> sums;
#endif
  const int depth = layout.run_bytes / sizeof(T);
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job, job.first_step * depth);
  const int half = problem.half_width();
  const int pitch = layout.pitch();
  const int stage_bytes = (2 * half + problem.m) * pitch;
  char* ring = dynamic_shared<char>();

  if (threadIdx.x < 2 * half) {
    const bool is_second = threadIdx.x >= half;
    const int row = threadIdx.x - (is_second ? half : 0);
    const int ahead = smaller(smaller(job.steps * depth, panels.a.depth) / N,
                              layout.prefetch_bytes / kVectorBytes);
    if (ahead > 0 && row < (is_second ? panels.b[1].rows : panels.b[0].rows)) {
      ptx::prefetch_range_to_l2(
          is_second ? panels.b[1].address(row, 0) : panels.b[0].address(row, 0),
          ahead * kVectorBytes);
    }
  }

  // A thread copies the same vector of every few rows. A stage has b's halves, then a.
  const int shift = __ffs(depth / N) - 1;
  const int line = threadIdx.x >> shift;
  const int lines = blockDim.x >> shift;
  const int along = (threadIdx.x - (line << shift)) * N;
  const auto fetch = [&](int step) {
    const int k = step * depth + along;
    const int bytes = smaller(larger(panels.a.depth - k, 0), N) * sizeof(T);
    const auto copy = [&](const Matrix<T>& matrix, int first, int count) {
      char* target =
          ring + step % kStreamingStages * stage_bytes + (first + line) * pitch + along * sizeof(T);
      const T* source = matrix.corner + line * matrix.row_stride + k;
#pragma unroll 2
      for (int row = line; row < smaller(count, matrix.rows); row += lines) {
        ptx::copy_async_zero_filled(target, source, bytes);
        target += lines * pitch;
        source += lines * matrix.row_stride;
      }
    };
    if (step < job.steps) {
      copy(panels.b[0], 0, half);
      copy(panels.b[1], half, half);
      copy(panels.a, 2 * half, problem.m);
    }
    ptx::commit_copies();
  };

  // Warps that have the same 16 rows take different parts of each run. Rows past b's last are never
  // filled, and their sums are dropped.
  const int warp = threadIdx.x / kWarpSize;
  const int part = warp % layout.parts;
  const int first_row = warp / layout.parts * 16;
  const int part_bytes = layout.run_bytes / layout.parts;
  ptx::await_previous_grid();
#pragma unroll 1
  for (int step = 1 - kStreamingStages; step < job.steps; ++step) {
    if (step >= 0) {
      ptx::wait_for_copy_groups<kStreamingStages - 2>();
      __syncthreads();
    }
    fetch(step + kStreamingStages - 1);
    if (step < 0) continue;
    const char* stage = ring + step % kStreamingStages * stage_bytes + part * part_bytes;
#pragma unroll 2
    for (int k = 0; k < part_bytes; k += 2 * kVectorBytes) {
      sums.add(stage + first_row * pitch + k, stage + 2 * half * pitch + k, pitch, problem.m);
    }
  }

  // The parts meet in the ring's place, as [part][row of a][row of b].
  __syncthreads();
  float* parts = dynamic_shared<float>();
  const int part_floats = problem.m * 2 * half;
  sums.write([&](int row, int column, float sum) {
    if (row < problem.m) parts[part * part_floats + row * 2 * half + first_row + column] = sum;
  });
  __syncthreads();
#pragma unroll 1
  for (int place = threadIdx.x; place < problem.m * half; place += blockDim.x) {
    const int row = place / half;
    const int column = place % half;
    float totals[2] = {};
    for (int i = 0; i < layout.parts; ++i) {
      totals[0] += parts[i * part_floats + row * 2 * half + column];
      totals[1] += parts[i * part_floats + row * 2 * half + half + column];
    }
    finish_strips<T, 1>(problem, job, row, column, {totals[0]}, {totals[1]});
  }
}

Status launch_streaming(const Plan& plan, Stream stream) {
  const StreamingLayout& layout = plan.streaming;
  const int columns = 2 * plan.problem.half_width();
  const LaunchShape shape{plan.blocks, columns / 16 * layout.parts * kWarpSize,
                          streaming_shared_bytes(layout, plan.problem.m, columns)};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::streaming", streaming<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, plan.problem, layout);
  });
}

}  // namespace warpsmith::matmul
