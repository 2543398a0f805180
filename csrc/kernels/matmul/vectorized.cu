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

// As ElementLoad, for a matrix whose lines are aligned.
template <class T, int Rows, int Depth, int Threads>
class VectorLoad {
 public:
  WS_DEVICE VectorLoad(const Matrix<T>& matrix, int k) : transposed_(matrix.transposed) {
    if (matrix.rows >= Rows && matrix.depth >= k + Depth) {
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        packs_[i] = load_pack<4>(matrix.address(row_of(i), k + k_of(i)));
      return;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto at = [&](int j) {
        return matrix(row_of(i) + (transposed_ ? j : 0), k + k_of(i) + (transposed_ ? 0 : j));
      };
      packs_[i] = Pack<T, 4>::of({at(0), at(1), at(2), at(3)});
    }
  }

  template <int Pitch>
  WS_DEVICE void store(float (&tile)[Depth][Pitch], int first_row) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float values[4];
      widen(packs_[i], values);
      float* target = &tile[k_of(i)][first_row + row_of(i)];
      if (transposed_) {
        *reinterpret_cast<Pack<float>*>(target) = Pack<float>::of(values);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) target[j * Pitch] = values[j];
      }
    }
  }

 private:
  static constexpr int kEach = Rows * Depth / 4 / Threads;

  // Along K, two threads take a sector of one row: more would meet in a bank when they store.
  WS_DEVICE int row_of(int i) const {
    const uint32_t vector = threadIdx.x + i * Threads;
    return (transposed_ ? vector * 4 : vector / 2) % Rows;
  }
  WS_DEVICE int k_of(int i) const {
    const uint32_t vector = threadIdx.x + i * Threads;
    return transposed_ ? vector * 4 / Rows : vector / 2 / Rows * 8 + vector % 2 * 4;
  }

  bool transposed_;
  Pack<T, 4> packs_[kEach];
};

template <class T>
__global__ void __launch_bounds__(kThreads) vectorized(const __grid_constant__ Problem problem) {
  // The sums take this memory over at the end.
  auto& a = *dynamic_shared<float[kDepth][kRows + 4]>();
  auto& b = *reinterpret_cast<float (*)[kDepth][kColumns + 4]>(&a + 1);
  static_assert(sizeof(a) + sizeof(b) <= AccumulatorTile<kRows, kColumns>::kBytes);
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job);

  Products products;
  for (int start = 0; start < problem.k; start += kDepth) {
    load_tiles<VectorLoad, kRows, kColumns, kThreads>(a, b, panels, start);
#pragma unroll 8
    for (int k = 0; k < kDepth; ++k) products.add(a[k], b[k]);
    __syncthreads();
  }
  products.finish<T>(problem, job);
}

Status launch_vectorized(const Plan& plan, Stream stream) {
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return launch_kernel("matmul::vectorized", vectorized<typename decltype(tag)::Type>,
                         {plan.blocks, kThreads, AccumulatorTile<kRows, kColumns>::kBytes}, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::matmul
