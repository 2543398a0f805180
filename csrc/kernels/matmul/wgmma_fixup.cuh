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

  WS_DEVICE void add_from(int block, float (&sums)[Blocks][Count]) const {
    while (ptx::read_flag(flag(block)) != token_) {
    }
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) *flag(block) = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 vector = __ldcg(vectors(block) + i * kWarpSize);
      const float values[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        ptx::add_in_place(sums[4 * i / Count][4 * i % Count + j], values[j]);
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
