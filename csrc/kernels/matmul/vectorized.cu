// Step 4: four elements a load, from global and from shared memory.
//
// As step 3 at 8 x 8, but a thread's rows and columns are two runs of four, so its 16 loads at each
// K become 4. What is left is the wait for global memory at every step, when nothing is computed.
#include "kernels/matmul/matrix.cuh"
#include "kernels/matmul/outer_product.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {
namespace {

constexpr int kRows = kRegisters8x8Tile.rows;
constexpr int kColumns = kRegisters8x8Tile.columns;
constexpr int kDepth = kRegisters8x8Tile.depth;
using Products = OuterProducts<kRows, kColumns, 8>;
constexpr int kThreads = Products::kThreads;

}  // namespace

// As load_tile(), for a matrix whose lines are aligned.
template <int Rows, bool Transposed, class T, int Pitch>
WS_DEVICE void load_vectors(float (&tile)[kDepth][Pitch], int first_row, const Matrix<T>& matrix,
                            int start) {
  constexpr int kEach = Rows * kDepth / 4 / kThreads;
  const auto row_of = [](int i) {
    return Transposed ? (threadIdx.x + i * kThreads) * 4 % Rows
                      : (threadIdx.x + i * kThreads) / 2 % Rows;
  };
  const auto k_of = [](int i) {
    const int vector = threadIdx.x + i * kThreads;
    return Transposed ? vector * 4 / Rows : vector / 2 / Rows * 8 + vector % 2 * 4;
  };
  float values[kEach][4];
  if (matrix.rows >= Rows && matrix.depth >= start + kDepth) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      widen(load_pack<4>(matrix.address(row_of(i), start + k_of(i))), values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kEach * 4; ++i) {
      values[i / 4][i % 4] = matrix(row_of(i / 4) + (Transposed ? i % 4 : 0),
                                    start + k_of(i / 4) + (Transposed ? 0 : i % 4));
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    float* target = &tile[k_of(i)][first_row + row_of(i)];
    if constexpr (Transposed) {
      *reinterpret_cast<Pack<float>*>(target) = Pack<float>::of(values[i]);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) target[j * Pitch] = values[i][j];
    }
  }
}

template <int Rows, class T, int Pitch>
WS_DEVICE void load_vectors(float (&tile)[kDepth][Pitch], int first_row, const Matrix<T>& matrix,
                            int start) {
  if (matrix.transposed) return load_vectors<Rows, true>(tile, first_row, matrix, start);
  load_vectors<Rows, false>(tile, first_row, matrix, start);
}

template <class T>
__global__ void __launch_bounds__(kThreads) vectorized(const __grid_constant__ Problem problem) {
  // The sums take this memory over at the end.
  auto& a = *dynamic_shared<float[kDepth][kRows + 4]>();
  auto& b = *reinterpret_cast<float (*)[kDepth][kColumns + 4]>(&a + 1);
  static_assert(sizeof(a) + sizeof(b) <= SumsTile<kRows, kColumns>::kBytes);
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job);

  Products products;
  for (int start = 0; start < problem.k; start += kDepth) {
    load_vectors<kRows>(a, 0, panels.a, start);
    load_vectors<kColumns / 2>(b, 0, panels.b[0], start);
    load_vectors<kColumns / 2>(b, kColumns / 2, panels.b[1], start);
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < kDepth; ++k) products.add(a[k], b[k]);
    __syncthreads();
  }
  products.finish<T>(problem, job);
}

Status launch_vectorized(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::vectorized", vectorized<typename decltype(tag)::Type>,
                         {plan.blocks, kThreads, SumsTile<kRows, kColumns>::kBytes}, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::matmul
