// Writes a quantised weight out in full, for `dequantize` and for products that no other kernel
// takes. A thread takes eight codes, and the writing bounds it.
#include "device/ptx/dependent_launch.cuh"
#include "kernels/projection/formats.cuh"
#include "kernels/projection/projection.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::projection {

inline constexpr int kUnpackThreads = 256;
inline constexpr int kEightsAThread = 4;

// In the low bits. With 4 bits, a thread's eight codes are one nibble of each half of four words.
WS_DEVICE uint32_t code_of(const Pack<uint32_t>& unit, int i, int shift) {
  return unit.words[i / 2] >> (i % 2 * 16 + shift);
}
WS_DEVICE uint32_t code_of(uint64_t bytes, int i, int /*shift*/) {
  return bytes >> 8 * i;
}

template <class T, class Format>
__global__ void __launch_bounds__(kUnpackThreads) unpack(const __grid_constant__ UnpackPlan plan) {
  constexpr int kBits = Format::kBits;
  using Word = std::conditional_t<kBits == 4, Pack<uint32_t>, uint64_t>;
  constexpr int N = kVectorWidth<T>;
  const int64_t first = int64_t{blockIdx.x} * kUnpackThreads * kEightsAThread + threadIdx.x;
  Word words[kEightsAThread];
  uint32_t groups[kEightsAThread];
  int shifts[kEightsAThread];
  T* targets[kEightsAThread];
  ptx::await_previous_grid();
#pragma unroll
  for (int i = 0; i < kEightsAThread; ++i) {
    const auto [row, eight] =
        plan.eights_in_row.divide(smaller(first + i * kUnpackThreads, plan.eights - 1));
    const auto* line = reinterpret_cast<const Word*>(plan.rows.values + row * plan.rows.pitch);
    words[i] = line[kBits == 4 ? eight / 4 : eight];
    shifts[i] = eight % 4 * 4;
    groups[i] = plan.rows.groups[row * plan.rows.groups_pitch +
                                 plan.eights_in_group.divide_as<uint32_t>(eight).quotient];
    targets[i] = static_cast<T*>(plan.output) + row * plan.output_pitch + 8 * eight;
  }
#pragma unroll
  for (int i = 0; i < kEightsAThread; ++i) {
    if (first + i * kUnpackThreads >= plan.eights) break;
#pragma unroll
    for (int part = 0; part < 8; part += N) {
      float values[N];
#pragma unroll
      for (int j = 0; j < N; ++j)
        values[j] = Format::weight(code_of(words[i], part + j, shifts[i]), groups[i]);
      store_pack(targets[i] + part, narrow<T>(values));
    }
  }
}

Status launch(const UnpackPlan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{ceil_div(plan.eights, kUnpackThreads * kEightsAThread), kUnpackThreads};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto kernel = plan.is_fp8      ? unpack<T, Fp8Format<Half>>
                        : plan.bits == 4 ? unpack<T, IntFormat<Half, 4>>
                                         : unpack<T, IntFormat<Half, 8>>;
    return launch_kernel("projection::unpacked", kernel, shape.starting_early(), stream, plan);
  });
}

}  // namespace warpsmith::projection
