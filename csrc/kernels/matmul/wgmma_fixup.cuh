// Stream-K: a warp hands its sums, through L2, to the same warp of the block that finishes the
// tile.
//
// A flag says that they are there. It holds a random 64-bit token of the launch, so the workspace
// needs no clearing; the reader resets it, so a replayed graph may use the same token again.
#pragma once

#include "device/ptx/flag.cuh"
#include "device/ptx/wgmma.cuh"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {

// The workspace has a slot for each warp of each block's tile: the flag's line, then the sums.
template <int Blocks, int Count>
class StreamKFixup {
 public:
  WS_DEVICE StreamKFixup(const Problem& problem, uint64_t token, int warps, int warp)
      : slots_(reinterpret_cast<char*>(problem.partials) + warp * kSlotBytes),
        block_bytes_(warps * kSlotBytes),
        token_(token) {}

  WS_DEVICE void send(int block, float (&sums)[Blocks][Count]) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* four = &sums[4 * i / Count][4 * i % Count];
      vectors(block)[i * kWarpSize] = {ptx::finished(four[0]), ptx::finished(four[1]),
                                       ptx::finished(four[2]), ptx::finished(four[3])};
    }
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) ptx::set_flag(flag(block), token_);
  }

  // From the `count` blocks before `own`, at most 32, which are `stride` apart. All their flags
  // take one trip to L2, and so do the sums of as many as there are registers for.
  WS_DEVICE void add_from(int own, int stride, int count, float (&sums)[Blocks][Count]) const {
    // The lanes leave together. Otherwise ptxas takes the whole main loop out of uniform registers.
    uint64_t* const watched = flag(own - smaller<int>(1 + threadIdx.x % kWarpSize, count) * stride);
    while (!__all_sync(0xffffffffU, ptx::read_flag(watched) == token_)) {
    }
    __syncwarp();
    *watched = 0;
    constexpr int kBatch = kVectors <= 4 ? 3 : 1;
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      const float4* first = vectors(own - count * stride);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const float4* part = first + j * stride * (block_bytes_ / kVectorBytes) + i * kWarpSize;
          const float4 vector = j == 0 || j < count ? __ldcg(part) : float4{};
          const float values[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
          for (int k = 0; k < 4; ++k)
            ptx::add_in_place(sums[4 * i / Count][4 * i % Count + k], values[k]);
        }
      }
    }
  }

 private:
  static constexpr int kVectors = Blocks * Count / 4;
  static constexpr int kSlotBytes = kFlagBytes + kVectors * kWarpSize * kVectorBytes;

  WS_DEVICE uint64_t* flag(int block) const {
    return reinterpret_cast<uint64_t*>(slots_ + block * block_bytes_);
  }
  WS_DEVICE float4* vectors(int block) const {
    return reinterpret_cast<float4*>(slots_ + block * block_bytes_ + kFlagBytes) +
           threadIdx.x % kWarpSize;
  }

  char* slots_;
  int block_bytes_;
  uint64_t token_;
};

}  // namespace warpsmith::matmul
