// For an operand that vectors and TMA cannot read in place: a copy whose lines are aligned,
// and end in zeros where they are not whole vectors.
//
// A thread writes one vector. Where the source's elements are adjacent it reads the two aligned
// vectors around them, and otherwise one element at a time. Memory bounds it.
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/unaligned.cuh"
#include "kernels/matmul/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

template <class Bits>
__global__ void __launch_bounds__(kElementThreads)
    repack(const __grid_constant__ Repack copy, Bits* target) {
  constexpr int N = kVectorWidth<Bits>;
  const auto [line, vector] = copy.vectors_in_line.divide(thread_in_grid());
  const Extent<Bits> extent(copy.source, copy.source_span);
  const int first = vector * N;
  const Bits* source = extent.begin + copy.line_start(line) + first * copy.step;
  ptx::await_previous_grid();
  if (line >= copy.lines || first >= copy.length) return;

  target += thread_in_grid() * N;
  if (copy.step == 1 && first + N <= copy.length)
    return store_pack(target, Straddle<Bits>::within(extent, source).get());
  Bits elements[N];
#pragma unroll
  for (int i = 0; i < N; ++i) elements[i] = first + i < copy.length ? source[i * copy.step] : 0;
  store_pack(target, Pack<Bits>::of(elements));
}

template <class Bits>
Status launch_repack_of(const Repack& copy, void* target, Stream stream) {
  const LaunchShape shape{ceil_div(copy.lines * copy.vectors_in_line.value(), kElementThreads),
                          kElementThreads};
  return launch_kernel("matmul::repack", repack<Bits>, shape.starting_early(), stream, copy,
                       static_cast<Bits*>(target));
}

Status launch_repack(const Repack& copy, DType dtype, void* target, Stream stream) {
  return (size_of(dtype) == 2 ? launch_repack_of<uint16_t>
                              : launch_repack_of<uint32_t>)(copy, target, stream);
}

}  // namespace warpsmith::matmul
