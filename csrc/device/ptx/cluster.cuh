// Thread block clusters (Hopper and later): blocks that run together and reach each other's shared
// memory.
#pragma once

#include "device/ptx/address.cuh"

namespace warpsmith::ptx {

WS_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

WS_DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

WS_DEVICE uint32_t cluster_index() {
  uint32_t index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// The two halves of the cluster's barrier. Every thread of every block takes part. The arrival
// publishes no writes, and so does not wait for any.
WS_DEVICE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

WS_DEVICE void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The address of the same shared variable in another block of the cluster.
WS_DEVICE uint32_t in_block(const void* shared, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(mapped)
      : "r"(shared_address(shared)), "r"(rank));
  return mapped;
}

// Stores a word in another block's shared memory, and counts its 4 bytes on a barrier there.
WS_DEVICE void send_word(uint32_t address, uint32_t word, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address),
      "r"(word), "r"(barrier)
      : "memory");
}

// The same for 16 bytes.
WS_DEVICE void send_vector(uint32_t address, float4 vector, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];"
      :
      : "r"(address), "f"(vector.x), "f"(vector.y), "f"(vector.z), "f"(vector.w), "r"(barrier)
      : "memory");
}

}  // namespace warpsmith::ptx
