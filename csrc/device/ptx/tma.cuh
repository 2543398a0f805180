// The tensor memory accelerator (Hopper and later): one thread asks for a whole box to be copied.
// What lies outside the tensor is read as zeros, and never written.
#pragma once

#include "core/tensor_map.h"
#include "device/ptx/address.cuh"

namespace warpsmith::ptx {

// The corner of a box, fastest axis first.
struct Corner {
  int x, y, z, w;
};

WS_DEVICE void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The box's bytes are counted on `barrier` as they land.
WS_DEVICE void tma_load(void* shared, const TensorMap& map, Corner at, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier))
      : "memory");
}

// The same, for data that L2 should evict first. Not for data that several SMs read: with any such
// hint, even the default one, a product of small tiles measured up to 40% slower.
WS_DEVICE void tma_load_once(void* shared, const TensorMap& map, Corner at, uint64_t* barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], policy; }" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier))
      : "memory");
}

// Only asks L2 for the box. That is safe even while another kernel may still write there.
WS_DEVICE void tma_prefetch(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

// One read from L2 lands at the same place, and counts on the same barrier, in each block of the
// cluster whose bit is set in `blocks`.
WS_DEVICE void tma_multicast(void* shared, const TensorMap& map, Corner at, uint64_t* barrier,
                             uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier)),
      "h"(blocks)
      : "memory");
}

// Each thread that wrote the source calls this, before the barrier that precedes a store.
WS_DEVICE void tma_fence_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

WS_DEVICE void tma_store(const TensorMap& map, Corner at, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(shared))
      : "memory");
}

// In a map with a fifth axis, at `turn` along it.
WS_DEVICE void tma_load(void* shared, const TensorMap& map, Corner at, int turn,
                        uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
        "r"(turn), "r"(shared_address(barrier))
      : "memory");
}

WS_DEVICE void tma_store(const TensorMap& map, Corner at, int turn, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
      :
      : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(turn),
        "r"(shared_address(shared))
      : "memory");
}

// A plain range, which needs no map. Both addresses and the length are multiples of 16.
WS_DEVICE void tma_store_range(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

WS_DEVICE void tma_load_range(void* shared, const void* global, int bytes, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// As tma_store_range(), but L2 adds each float to what is there, atomically.
WS_DEVICE void tma_add_range(float* global, const void* shared, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(global), "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

// Makes a group of this thread's stores since the last group. It then waits until all but the
// latest `Pending` groups have read their shared memory, which may then be reused.
template <int Pending = 0>
WS_DEVICE void tma_wait_for_sources() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read %0;" ::"n"(Pending)
               : "memory");
}

}  // namespace warpsmith::ptx
