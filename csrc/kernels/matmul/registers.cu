// Step 3: tiles in registers.
//
// A thread takes `Side` x `Side` results. At each K it loads `Side` values of a and of b from
// shared memory, and adds their outer product: 2 multiply-adds a load at 4 x 4, and 4 at 8 x 8. Its
// rows and columns are spread over the tile, so that a warp's loads fall in different banks.
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

template <class T, int Side, int Rows, int Columns, int Depth>
__global__ void __launch_bounds__(Rows / Side * Columns / Side)
    registers(const __grid_constant__ Problem problem) {
  constexpr int kDown = Rows / Side;
  constexpr int kAcross = Columns / Side;
  constexpr int kThreads = kDown * kAcross;
  // The sums take this memory over at the end.
  auto& a = *dynamic_shared<float[Depth][Rows + 1]>();
  auto& b = *reinterpret_cast<float (*)[Depth][Columns + 1]>(&a + 1);
  const Job job = problem.tiling.job(blockIdx.x);
  const Panels<T> panels(problem, job);
  const int row = threadIdx.x / kAcross;
  const int column = threadIdx.x % kAcross;

  float sums[Side][Side] = {};
  for (int start = 0; start < problem.k; start += Depth) {
    load_tiles<ElementLoad, Rows, Columns, kThreads>(a, b, panels, start);
#pragma unroll 8
    for (int k = 0; k < Depth; ++k) {
#pragma unroll
      for (int i = 0; i < Side; ++i) {
#pragma unroll
        for (int j = 0; j < Side; ++j)
          sums[i][j] += a[k][row + i * kDown] * b[k][column + j * kAcross];
      }
    }
    __syncthreads();
  }

  using Accumulators = AccumulatorTile<Rows, Columns>;
#pragma unroll
  for (int i = 0; i < Side; ++i) {
#pragma unroll
    for (int j = 0; j < Side; ++j)
      Accumulators::at(row + i * kDown, column + j * kAcross) = sums[i][j];
  }
  Accumulators::template finish<T>(problem, job);
}

template <int Side, const TileSize& Tile>
Status launch_with_side(const char* name, const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.blocks, Tile.rows / Side * Tile.columns / Side,
                          larger(AccumulatorTile<Tile.rows, Tile.columns>::kBytes,
                                 4 * Tile.depth * (Tile.rows + Tile.columns + 2))};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel(name, registers<T, Side, Tile.rows, Tile.columns, Tile.depth>, shape,
                         stream, plan.problem);
  });
}

Status launch_registers(const Plan& plan, Stream stream) {
  return plan.variant == Variant::kRegisters4x4
             ? launch_with_side<4, kRegisters4x4Tile>("matmul::registers_4x4", plan, stream)
             : launch_with_side<8, kRegisters8x8Tile>("matmul::registers_8x8", plan, stream);
}

}  // namespace warpsmith::matmul
