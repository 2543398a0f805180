// The plainest grouped kernel, for float32, for any strides, and for GPUs whose tensor cores do not
// take the dtype. A block finds its job and then works as step 3 of the matmul ladder does: tiles
// go through shared memory, and each thread has 4 x 4 sums.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/experts/jobs.cuh"
#include "kernels/experts/shapes.h"
#include "kernels/projection/formats.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

constexpr int kTiledThreads = 256;
constexpr int kTiledSide = kTiledTile.rows;
constexpr int kTiledDepth = kTiledTile.depth;
using FloatTile = float[kTiledDepth][kTiledSide + 4];

WS_DEVICE float unpacked_at(const Codes& codes, int64_t row, int k) {
  const projection::Format& format = codes.format;
  const auto* line = reinterpret_cast<const uint8_t*>(codes.rows.values + row * codes.rows.pitch);
  const uint32_t group =
      codes.rows
          .groups[row * codes.rows.groups_pitch + k / static_cast<uint32_t>(format.group_size)];
  if (format.is_fp8) return projection::Fp8Format<Half>::weight(line[k], group);
  if (format.bits == 8) return projection::IntFormat<Half, 8>::weight(line[k], group);
  const uint32_t byte = line[k / 32 * 16 + k % 8 * 2 + k / 16 % 2];
  return projection::IntFormat<Half, 4>::weight(byte >> k / 8 % 2 * 4, group);
}

// Neighbouring threads take neighbours along K, or else along the side.
template <class Read>
WS_DEVICE void fill_tile(FloatTile& tile, bool along_k, Read read) {
#pragma unroll
  for (int i = threadIdx.x; i < kTiledSide * kTiledDepth; i += kTiledThreads) {
    const int k = along_k ? i % kTiledDepth : i / kTiledSide;
    const int row = along_k ? i / kTiledDepth : i % kTiledSide;
    tile[k][row] = read(row, k);
  }
}

template <class T, bool IsGradient>
__global__ void __launch_bounds__(kTiledThreads)
    tiled(const __grid_constant__ Problem problem, const __grid_constant__ Codes codes) {
  __shared__ __align__(kVectorBytes) FloatTile left;
  __shared__ __align__(kVectorBytes) FloatTile right;
  ptx::await_previous_grid();
  GroupedJobs<IsGradient> jobs(problem);
  if (!jobs.seek(blockIdx.x)) return;
  const GroupJob job = jobs.job(blockIdx.x);
  const int rows = IsGradient ? problem.m - job.row : job.count;
  const int depth = IsGradient ? job.count : job.batch < problem.groups ? problem.k : 0;
  const auto element = [&](const SortedRows& matrix, int row, int column) {
    const int source = matrix.source_of(job.first + row);
    return to_float(static_cast<const T*>(matrix.data)[source * matrix.pitch + column]);
  };
  const auto weight = [&](int column, int k) {
    const int64_t* strides = problem.weight_strides;
    if (codes.format.bits >= 16) {
      const T* all = static_cast<const T*>(problem.weight);
      return to_float(all[job.batch * strides[0] + column * strides[1] + k * strides[2]]);
    }
    const int64_t first_row = int64_t{job.batch} * (codes.transposed ? problem.k : problem.n);
    const int row = codes.transposed ? k : column;
    return to_float(
        from_float<T>(unpacked_at(codes, first_row + row, codes.transposed ? column : k)));
  };

  const int own_row = threadIdx.x / 16 * 4;
  const int own_column = threadIdx.x % 16 * 4;
  float sums[4][4] = {};
  for (int first = 0; first < depth; first += kTiledDepth) {
    fill_tile(left, !IsGradient, [&](int row, int k) {
      if (row >= rows || (k += first) >= depth) return 0.0F;
      return IsGradient ? element(problem.a, k, job.row + row) : element(problem.a, row, k);
    });
    fill_tile(right, !IsGradient && problem.weight_strides[2] == 1, [&](int column, int k) {
      if ((column += job.column) >= problem.n || (k += first) >= depth) return 0.0F;
      return IsGradient ? element(problem.b, k, column) : weight(column, k);
    });
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTiledDepth; ++k) {
      const Pack<float> a = load_pack<4>(&left[k][own_row]);
      const Pack<float> b = load_pack<4>(&right[k][own_column]);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = fmaf(a[i / 4], b[i % 4], sums[i / 4][i % 4]);
    }
    __syncthreads();
  }

  const T* bias = job.batch < problem.groups ? static_cast<const T*>(problem.bias) : nullptr;
  const int64_t first_row = IsGradient ? int64_t{job.batch} * problem.m + job.row : job.first;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = own_row + i / 4;
    const int column = job.column + own_column + i % 4;
    if (row >= rows || column >= problem.n) continue;
    float sum = problem.is_spoiled(job) ? not_a_number() : sums[i / 4][i % 4];
    if (bias != nullptr) sum += to_float(bias[int64_t{job.batch} * problem.n + column]);
    static_cast<T*>(problem.output)[(first_row + row) * problem.n + column] = from_float<T>(sum);
  }
}

Status launch_tiled(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.blocks, kTiledThreads};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel("experts::tiled", plan.is_gradient ? tiled<T, true> : tiled<T, false>,
                         shape.starting_early(), stream, plan.problem, plan.codes);
  });
}

}  // namespace warpsmith::experts
