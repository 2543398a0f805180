// Cluster scope: a ring of shared-memory stages that a producer fills by TMA and consumers drain.
//
// Each stage has two barriers. `full` opens when its bytes have landed, and `empty` when every warp
// that reads it is done, in all blocks of the cluster, since a multicast overwrites it in each.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/warpgroup.cuh"

namespace warpsmith {

inline constexpr int kMostStages = 16;

struct PipelineBarriers {
  uint64_t full[kMostStages];
  uint64_t empty[kMostStages];
};

// One thread's place in the ring.
class Pipeline {
 public:
  // Every thread of the cluster constructs one, together. `cluster` is the number of blocks that
  // share the stages: all of them, or 1.
  WS_DEVICE Pipeline(PipelineBarriers& barriers, int stages, int producers, int reading_warps,
                     int cluster)
      : barriers_(barriers),
        stages_(stages),
        cluster_(cluster),
        told_(ptx::in_block(barriers.empty, ptx::cluster_rank() ^ (threadIdx.x & (cluster - 1)))) {
    // A warp's lanes would do this one after another, so the warps share it.
    const int warp = __shfl_sync(0xffffffffU, threadIdx.x / kWarpSize, 0);
#pragma unroll 1
    for (int i = warp; i < stages; i += blockDim.x / kWarpSize) {
      if (ptx::is_elected()) {
        ptx::mbarrier_init(&barriers.full[i], producers);
        ptx::mbarrier_init(&barriers.empty[i], reading_warps * cluster);
      }
    }
    __syncthreads();
    if (ptx::cluster_size() > 1) {
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
    }
  }

  WS_DEVICE int stage() const { return stage_; }

  // The same in a ring that is twice as long.
  WS_DEVICE int slot() const { return stage_ + lap_ * stages_; }

  WS_DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

  // Past stages that another consumer takes.
  WS_DEVICE void skip(int count) {
    const int laps = (stage_ + count) / stages_;
    stage_ += count - laps * stages_;
    lap_ ^= laps & 1;
  }

  // A producer: waits for the stage to be free, and gives the barrier for its copies. It must then
  // arrive there, with the number of bytes to expect.
  WS_DEVICE uint64_t* acquire() {
    // A new barrier counts as having finished an odd phase, so the first lap does not wait.
    ptx::mbarrier_wait(&barriers_.empty[stage_], lap_ ^ 1);
    return &barriers_.full[stage_];
  }

  // One producer, at the end: a block must outlive the other blocks' arrivals at its barriers.
  WS_DEVICE void outlast_readers() {
    for (int i = 0; cluster_ > 1 && i < stages_; ++i, advance()) acquire();
  }

  WS_DEVICE void wait_until_full() { ptx::mbarrier_wait(&barriers_.full[stage_], lap_); }

  WS_DEVICE bool is_full() { return ptx::mbarrier_test(&barriers_.full[stage_], lap_); }

  // A whole warp of a consumer calls it, and a lane tells each block. A negative stage is none.
  WS_DEVICE void release(int stage) {
    const int lane = threadIdx.x % kWarpSize;
    ptx::mbarrier_arrive_at_if(lane < cluster_ && stage >= 0, told_ + stage * sizeof(uint64_t));
  }

 private:
  PipelineBarriers& barriers_;
  int stages_;
  int cluster_;
  uint32_t told_;  // the `empty` barriers of the block that this lane tells
  int stage_ = 0;
  int lap_ = 0;
};

}  // namespace warpsmith
