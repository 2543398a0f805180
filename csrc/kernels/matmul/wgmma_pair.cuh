// K split between the two blocks of a cluster. Each sends the other half of its sums, straight into
// its shared memory, and finishes the half that it keeps.
//
// A tile twice as large then fills the same SMs, and each takes in fewer bytes for its products.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/wgmma.cuh"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {

// Of one warp's sums, at the same address in both blocks.
template <int Count>
class Inbox {
 public:
  static constexpr int kBytes = Count * kWarpSize * sizeof(float);

  WS_DEVICE Inbox(char* memory, uint64_t* filled)
      : vectors_(reinterpret_cast<float4*>(memory) + threadIdx.x % kWarpSize), filled_(filled) {}

  // One thread calls it, before the cluster's first barrier.
  static WS_DEVICE void open(uint64_t* filled) { ptx::mbarrier_init(filled, 1); }

  WS_DEVICE void send(int rank, float (&sums)[Count]) const {
    const uint32_t to = ptx::in_block(vectors_, rank);
    const uint32_t filled = ptx::in_block(filled_, rank);
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) {
      const float* four = sums + 4 * i;
      ptx::send_vector(to + i * kWarpSize * kVectorBytes,
                       {ptx::finished(four[0]), ptx::finished(four[1]), ptx::finished(four[2]),
                        ptx::finished(four[3])},
                       filled);
    }
  }

  WS_DEVICE void add_to(float (&sums)[Count]) const {
    if (threadIdx.x % kWarpSize == 0) ptx::mbarrier_arrive_expecting(filled_, kBytes);
    ptx::mbarrier_wait(filled_, 0);
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) {
      const float4 vector = vectors_[i * kWarpSize];
      const float values[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::add_in_place(sums[4 * i + j], values[j]);
    }
  }

 private:
  float4* vectors_;
  uint64_t* filled_;
};

}  // namespace warpsmith::matmul
