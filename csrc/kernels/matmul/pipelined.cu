// Step 5: cp.async with several stages. This is the float32 kernel.
//
// Tiles arrive in shared memory while earlier ones are multiplied, and pass through no register,
// which leaves room for 8 x 16 results a thread. An operand whose K is contiguous is copied an
// element at a time, to turn it on the way. Read along K instead, both factors of a multiply-add
// would come from the same register bank, which measured 27% slower. The multiply-add units bound
// it.
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/outer_product.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::matmul {

constexpr TileSize kTile = staged_tile(sizeof(float));
using Products = OuterProducts<kTile.rows, kTile.columns, 16>;
// Rows lie side by side. With 4 of padding, a warp's 4 rows by 8 of K fall in different banks.
using Tile = PaddedTile<float, kTile.rows, kTile.depth, true, 4>;

template <class Ring>
__global__ void __launch_bounds__(Products::kThreads, 2)
    pipelined(const __grid_constant__ Problem problem) {
  const Job job = problem.tiling.job(blockIdx.x);
  Products products;
  Ring::template run<1>(problem, job, [&](const Tile& a, const Tile& b, int k) {
    products.add(a.at(0, k), b.at(0, k));
  });
  products.finish<float>(problem, job);
}

Status launch_pipelined(const Plan& plan, Stream stream) {
  return with_layouts(plan.problem, [&](auto a, auto b) {
    using Ring = Stages<Tile, decltype(a)::value, Tile, decltype(b)::value, Products::kThreads, 3>;
    return launch_kernel("matmul::pipelined", pipelined<Ring>, Ring::shape(plan), stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::matmul
