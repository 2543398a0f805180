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

template <class T>
constexpr bool kOnTensorCores = sizeof(T) == 2 && ptx::kHasMma<T>;
template <class T>
constexpr int kMostThreads = kMostStreamingWarps * kWarpSize / (kOnTensorCores<T> ? 1 : 2);

// In both kinds of sums, lane l has vector l % 8 of a line of b's rows l / 8, l / 8 + 4 and so on.
// It has the same vector of kReads rows of a, and its read number i is of row_of(i). In the end,
// part(i) is what its half of the lines adds to row 4 i + l % 4 of a, for its four rows of b.
//
// A sum does not care in which order K comes, so those vectors serve as tensor-core fragments as
// they are. The tensor cores then see each half of a line as a row of its own, of b and of a alike.
// Only the products of matching halves count.
template <class T, int Rows>
struct TensorCoreAccumulators {
  static constexpr int kReads = Rows / 4;
  float sums[kReads][2][4] = {};

  static WS_DEVICE int row_of(int read) { return 4 * read + threadIdx.x % kWarpSize / 8; }

  WS_DEVICE void add(const Pack<T> (&b)[4], const Pack<T> (&a)[kReads]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = i / 2 * 2;
      const uint32_t* upper = b[i % 2 * 2].words + word;
      const uint32_t* lower = b[i % 2 * 2 + 1].words + word;
#pragma unroll
      for (int read = 0; read < kReads; ++read) {
        ptx::mma<T>(sums[read][i % 2], {upper[0], lower[0], upper[1], lower[1]},
                    a[read].words[word], a[read].words[word + 1]);
      }
    }
  }

  WS_DEVICE float4 part(int four) const {
    const auto& [upper, lower] = sums[four];
    if ((threadIdx.x & 4) == 0) return {upper[0], upper[2], lower[0], lower[2]};
    return {upper[1], upper[3], lower[1], lower[3]};
  }
};

// For float32, and for bfloat16 on Turing.
template <class T, int Rows>
struct ScalarAccumulators {
  static constexpr int kReads = Rows;
  float sums[Rows][4] = {};

  static WS_DEVICE int row_of(int read) { return read; }

  WS_DEVICE void add(const Pack<T> (&b)[4], const Pack<T> (&a)[kReads]) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
#pragma unroll
      for (int i = 0; i < 4 * kVectorWidth<T>; ++i)
        sums[row][i % 4] += to_float(a[row][i / 4]) * to_float(b[i % 4][i / 4]);
    }
  }

  WS_DEVICE float4 part(int four) {
    float4 own{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto& row = sums[4 * four + i];
      warp_reduce_each<Sum>(row, 4);
      if (threadIdx.x % 4 == i) own = {row[0], row[1], row[2], row[3]};
    }
    return own;
  }
};

template <class T, int Rows>
__global__ void __launch_bounds__(kMostThreads<T>, 1)
    streaming(const __grid_constant__ Problem problem, int prefetch_bytes) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kLine = 8 * N;
  constexpr int kStep = kStreamingBytes / sizeof(T);
  // Of a warp's turn.
  constexpr int kDepth = kOnTensorCores<T> || Rows < kStreamingRows ? kStep : kLine;
  using Accumulators = std::conditional_t<kOnTensorCores<T>, TensorCoreAccumulators<T, Rows>,
                                          ScalarAccumulators<T, Rows>>;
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
  const int own = warp * kDepth + lane % 8 * N;
  const T* of_b[4];
  const T* of_a[Accumulators::kReads];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    of_b[i] = ptx::computed_early(row_of(panels.b[i / 2], i % 2 * 4 + lane / 8) + own);
#pragma unroll
  for (int i = 0; i < Accumulators::kReads; ++i)
    of_a[i] = ptx::computed_early(row_of(panels.a, Accumulators::row_of(i)) + own);
  // Until the end, when there are registers for it again.
  __shared__ int4 place_of_tile;
  if (threadIdx.x == 0) place_of_tile = {job.batch, job.row, job.column, job.partial};
  if (threadIdx.x < 16 && prefetch_bytes > 0) {
    const T* row = threadIdx.x < 8 ? row_of(panels.b[0], lane) : row_of(panels.b[1], lane - 8);
    ptx::prefetch_range_to_l2(row, smaller<int>(length, prefetch_bytes / sizeof(T)) * sizeof(T));
  }
  ptx::await_previous_grid();

  Accumulators sums;
  int left = length - warp * kDepth;
#pragma unroll 1
  for (; left >= kDepth; left -= warps * kDepth) {
    constexpr int kLines = kDepth / kLine;
    Pack<T> b[kLines][4];
    Pack<T> a[kLines][Accumulators::kReads];
    // b goes first, since it comes from farther away. The barriers keep the compiler to this order.
#pragma unroll
    for (int i = 0; i < 4 * kLines; ++i) b[i / 4][i % 4] = stream_pack(of_b[i % 4] + i / 4 * kLine);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Accumulators::kReads * kLines; ++i)
      a[i % kLines][i / kLines] = load_pack<N>(of_a[i / kLines] + i % kLines * kLine);
    __syncwarp();
#pragma unroll
    for (int line = 0; line < kLines; ++line) sums.add(b[line], a[line]);
#pragma unroll
    for (const T*& pointer : of_b) pointer += warps * kDepth;
#pragma unroll
    for (const T*& pointer : of_a) pointer += warps * kDepth;
  }
  // One warp is left with less than a turn.
#pragma unroll 1
  for (int k = 0; k < left; k += kLine) {
    Pack<T> b[4] = {};
    Pack<T> a[Accumulators::kReads] = {};
    if (k + lane % 8 * N < left) {
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i] = stream_pack(of_b[i] + k);
#pragma unroll
      for (int i = 0; i < Accumulators::kReads; ++i) a[i] = load_pack<N>(of_a[i] + k);
    }
    sums.add(b, a);
  }

  float4* parts = dynamic_shared<float4>() + lane;
#pragma unroll
  for (int four = 0; four < Rows / 4; ++four)
    parts[(four * warps + warp) * kWarpSize] = sums.part(four);
  __syncthreads();
  const int4 tile = place_of_tile;
#pragma unroll 1
  for (int four = warp; four < Rows / 4; four += warps) {
    float4 total{};
#pragma unroll 8
    for (int i = 0; i < warps; ++i) {
      const float4 part = parts[(four * warps + i) * kWarpSize];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    // The two halves of the lines meet, and each lane keeps one column from each half of the tile.
    const bool is_odd = (lane & 4) != 0;
    const float first = (is_odd ? total.y : total.x) + shuffle_xor(is_odd ? total.x : total.y, 4);
    const float second = (is_odd ? total.w : total.z) + shuffle_xor(is_odd ? total.z : total.w, 4);
    finish_strips<T, 1>(problem, {tile.x, tile.y, tile.z, 0, 0, tile.w}, 4 * four + lane % 4,
                        (lane & 4) + lane / 8, {first}, {second});
  }
}

Status launch_streaming(const Plan& plan, Stream stream) {
  const int rows = streaming_rows_for(plan.problem.m);
  const int threads = plan.warps * kWarpSize;
  const LaunchShape shape{plan.blocks, threads, threads * rows / 4 * kVectorBytes};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto kernel = rows == 4   ? streaming<T, 4>
                        : rows == 8 ? streaming<T, 8>
                                    : streaming<T, kStreamingRows>;
    return launch_kernel("matmul::streaming", kernel, shape.starting_early(), stream, plan.problem,
                         plan.prefetch_bytes);
  });
}

}  // namespace warpsmith::matmul
