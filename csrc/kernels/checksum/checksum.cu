// The NH hash of UMAC: each pair of words, plus keys that depend on their place, is multiplied to
// 64 bits, and the products are added up. Integer sums are the same in any order.
#include "kernels/checksum/checksum.h"

#include "device/block.cuh"
#include "device/philox.cuh"
#include "device/reducers.cuh"
#include "device/strip.cuh"
#include "kernels/runtime/batch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::checksum {

inline constexpr int kThreads = 256;
using Arrays = Batch<Bytes, kBlockBytes>;

__global__ void __launch_bounds__(kThreads)
    hash(const __grid_constant__ Arrays arrays, uint64_t* total) {
  constexpr int kLoads = 4;
  constexpr int kStride = kThreads * kVectorBytes;
  int64_t begin;
  const Bytes& own = arrays.own(begin);
  const auto* data = static_cast<const uint8_t*>(own.data) + begin;
  const int count = static_cast<int>(smaller<int64_t>(own.count - begin, kBlockBytes));
  uint32_t keys[4] = {threadIdx.x, static_cast<uint32_t>(begin / kBlockBytes), own.place, 0};
  uint64_t sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * kVectorBytes; first < count; first += kLoads * kStride) {
    Pack<uint8_t> packs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      packs[i] = load_strip<kVectorBytes>(data + first + i * kStride, count - first - i * kStride);
#pragma unroll
    for (const Pack<uint8_t>& pack : packs) {
      philox(keys);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        sum += uint64_t{pack.words[i] + keys[i]} * (pack.words[i + 1] + keys[i + 1]);
    }
  }
  sum = block_reduce<WholeSum>(sum);
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), sum);
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  return Arrays::for_each(plan.args.arrays, [&](const Arrays& arrays, int blocks) {
    return launch_kernel("checksum::hash", hash, {blocks, kThreads}, stream, arrays, plan.args.sum);
  });
}

}  // namespace warpsmith::checksum
