// Cluster scope (Hopper and later): blocks meet in each other's shared memory.
#pragma once

#include "device/block.cuh"
#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"

namespace warpsmith {

// One reduction over every thread of a cluster. Construct it as the kernel starts: a block's shared
// memory exists only once that block runs, and the constructor tells the others that this one does.
//
// Each block sends its result to all of them and then reads only its own memory, so none has to
// outlive the rest. The cluster's barrier could order those writes too, but only with a fence on
// all of memory; a barrier that counts the bytes as they arrive needs none.
template <class Reducer>
class ClusterReduction {
 public:
  using State = typename Reducer::State;

  WS_DEVICE ClusterReduction() {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&mailbox().arrived, 1);
      ptx::mbarrier_arrive_expecting(&mailbox().arrived, ptx::cluster_size() * sizeof(State));
    }
    __syncwarp();
    ptx::cluster_arrive_relaxed();
  }

  WS_DEVICE State operator()(State state) const {
    const int blocks = ptx::cluster_size();
    Mailbox& mail = mailbox();
    state = block_reduce<Reducer>(state);
    ptx::cluster_wait();
    // A block alone is launched as no cluster, and sending is then an illegal instruction.
    if (blocks == 1) return state;
    if (threadIdx.x < blocks) {
      uint32_t words[sizeof(State) / 4];
      memcpy(words, &state, sizeof(State));
      const uint32_t slot = ptx::in_block(&mail.of_block[ptx::cluster_rank()], threadIdx.x);
#pragma unroll
      for (int i = 0; i < sizeof(State) / 4; ++i) {
        ptx::send_word(slot + 4 * i, words[i], ptx::in_block(&mail.arrived, threadIdx.x));
      }
    }
    ptx::mbarrier_wait(&mail.arrived, 0);
    const int lanes = lanes_for(blocks);
    const int block = threadIdx.x & (lanes - 1);
    return warp_reduce<Reducer>(block < blocks ? mail.of_block[block] : Reducer::identity(), lanes);
  }

 private:
  struct Mailbox {
    uint64_t arrived;
    State of_block[kMaxClusterBlocks];
  };

  static WS_DEVICE Mailbox& mailbox() {
    __shared__ Mailbox mail;
    return mail;
  }
};

}  // namespace warpsmith
