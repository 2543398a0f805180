// Step 5: cp.async with several stages. This is the float32 kernel.
//
// Tiles arrive in shared memory while earlier ones are multiplied, and pass through no register. So
// they cannot be transposed on the way: where K is contiguous, a thread loads four steps of K for
// one row instead of four rows at one K. Either way it has 4 of K for all its rows and columns.
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::matmul {

// A thread's `Count` rows of a tile that `Sharers` threads divide among them.
template <class Tile, int Count, int Sharers>
struct OwnRows {
  int place;

  // Neighbouring threads read neighbouring vectors, or neighbouring lines.
  WS_DEVICE int operator[](int i) const {
    return Tile::kTransposed ? (i / 4 * Sharers + place) * 4 + i % 4 : i * Sharers + place;
  }

  WS_DEVICE void load(const Tile& tile, int k, float (&values)[Count][4]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if constexpr (Tile::kTransposed) {
        const Pack<float> rows = load_pack<4>(tile.at((*this)[i / 4 * 4], k + i % 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i / 4 * 4 + j][i % 4] = rows[j];
      } else {
        widen(load_pack<4>(tile.at((*this)[i], k)), values[i]);
      }
    }
  }
};

template <class Ring, int Blocks, int Unroll>
__global__ void __launch_bounds__(Ring::kThreads, Blocks)
    pipelined(const __grid_constant__ Problem problem) {
  constexpr int kOwnRows = 8;
  constexpr int kDown = Ring::kRows / kOwnRows;
  constexpr int kAcross = Ring::kThreads / kDown;
  constexpr int kOwnColumns = Ring::kColumns / kAcross;
  const Job job = problem.tiling.job(blockIdx.x);
  // A warp is 4 threads down by 8 across.
  const int strip = threadIdx.x / 8;
  const OwnRows<typename Ring::A, kOwnRows, kDown> rows{strip % kDown};
  const OwnRows<typename Ring::B, kOwnColumns, kAcross> columns{strip / kDown * 8 +
                                                                static_cast<int>(threadIdx.x % 8)};

  float sums[kOwnRows][kOwnColumns] = {};
  Ring::run(problem, job, [&](const auto& a, const auto& b) {
#pragma unroll Unroll
    for (int start = 0; start < Ring::kDepth; start += 4) {
      float left[kOwnRows][4];
      float right[kOwnColumns][4];
      rows.load(a, start, left);
      columns.load(b, start, right);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
          for (int j = 0; j < kOwnColumns; ++j) sums[i][j] += left[i][k] * right[j][k];
        }
      }
    }
  });

#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) Ring::Sums::at(rows[i], columns[j]) = sums[i][j];
  }
  Ring::Sums::template finish<float>(problem, job);
}

template <int Threads, int Blocks, int Unroll>
Status go(const Plan& plan, Stream stream) {
  return with_layouts(plan.problem, [&](auto a, auto b) {
    using Ring = Stages<float, decltype(a)::value, decltype(b)::value, Threads, 3>;
    return launch_kernel("matmul::pipelined", pipelined<Ring, Blocks, Unroll>, Ring::shape(plan),
                         stream, plan.problem);
  });
}

Status launch_pipelined(const Plan& plan, Stream stream) {
  const int v = getenv("FV") ? atoi(getenv("FV")) : 0;
  if (v == 1) return go<128, 2, 1>(plan, stream);
  if (v == 2) return go<256, 2, 4>(plan, stream);
  if (v == 3) return go<256, 1, 4>(plan, stream);
  if (v == 4) return go<256, 2, 1>(plan, stream);
  return go<128, 2, 4>(plan, stream);
}

}  // namespace warpsmith::matmul
