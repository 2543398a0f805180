// Block scope: a contiguous range moved between global and shared memory in whole vectors, so that
// threads can then visit it in any pattern. A buffer is 16-byte aligned and 16 bytes longer than
// its range, which keeps the alignment that it has in global memory.
#pragma once

#include "core/peel.h"
#include "device/ptx/async_copy.cuh"
#include "device/unaligned.cuh"

namespace warpsmith {

// Where the first element of the range at `global` stands in `buffer`.
template <class T>
WS_DEVICE T* staged_like(void* buffer, const T* global) {
  return static_cast<T*>(buffer) + past_boundary<kVectorWidth<T>>(global);
}

// Starts the copy. finish_staging() completes it.
template <class T>
WS_DEVICE T* stage_in(void* buffer, const T* global, int count) {
  T* staged = staged_like(buffer, global);
  const Peel<kVectorWidth<T>> peel(global, count);
  for (int pack = threadIdx.x; pack < peel.packs; pack += blockDim.x) {
    const int position = peel.pack_position(pack);
    ptx::copy_async(reinterpret_cast<Pack<T>*>(staged + position),
                    reinterpret_cast<const Pack<T>*>(global + position));
  }
  if (threadIdx.x < peel.edges) {
    const int position = peel.edge_position(threadIdx.x);
    staged[position] = global[position];
  }
  return staged;
}

WS_DEVICE void finish_staging() {
  ptx::wait_for_copies();
  __syncthreads();
}

// `staged` comes from staged_like(buffer, global), and a barrier has followed the writes to it.
template <class T>
WS_DEVICE void stage_out(T* global, const T* staged, int count) {
  const Peel<kVectorWidth<T>> peel(global, count);
  for (int pack = threadIdx.x; pack < peel.packs; pack += blockDim.x) {
    const int position = peel.pack_position(pack);
    store_pack(global + position, load_pack<kVectorWidth<T>>(staged + position));
  }
  if (threadIdx.x < peel.edges) {
    const int position = peel.edge_position(threadIdx.x);
    global[position] = staged[position];
  }
}

}  // namespace warpsmith
