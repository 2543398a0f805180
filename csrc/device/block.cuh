// Block scope: warps meet in shared memory. Every thread of the block must make each call.
#pragma once

#include "core/column_block.h"
#include "device/warp.cuh"

namespace warpsmith {

// It follows the kernel's static shared memory, on a line of its own. With lines that began 64
// bytes off, cp.async streamed weights a fifth more slowly.
template <class T>
WS_DEVICE T* dynamic_shared() {
  alignas(128) extern __shared__ uint4 dynamic_shared_vectors[];
  return reinterpret_cast<T*>(dynamic_shared_vectors);
}

// Gives every thread the block's result, for one barrier. The block is a whole number of warps.
// A second call with the same reducer needs a barrier before it.
template <class Reducer>
WS_DEVICE typename Reducer::State block_reduce(typename Reducer::State state) {
  __shared__ typename Reducer::State of_warp[kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  state = warp_reduce<Reducer>(state);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = state;
  __syncthreads();
  const int lanes = lanes_for(warps);
  const int warp = threadIdx.x & (lanes - 1);
  return warp_reduce<Reducer>(warp < warps ? of_warp[warp] : Reducer::identity(), lanes);
}

// The threads that share one row: part of a warp (a power of two), or else the whole block.
struct RowTeam {
  int size;

  WS_DEVICE bool is_block() const { return size > kWarpSize; }
  WS_DEVICE int member() const { return is_block() ? threadIdx.x : threadIdx.x & (size - 1); }
  WS_DEVICE int per_block() const { return is_block() ? 1 : blockDim.x >> (__ffs(size) - 1); }
  WS_DEVICE int in_block() const { return is_block() ? 0 : threadIdx.x >> (__ffs(size) - 1); }
  WS_DEVICE int64_t in_grid() const { return int64_t{blockIdx.x} * per_block() + in_block(); }

  template <class Reducer>
  WS_DEVICE typename Reducer::State reduce(typename Reducer::State state) const {
    return is_block() ? block_reduce<Reducer>(state) : warp_reduce<Reducer>(state, size);
  }
};

// Merges each thread's N states with those of the threads above and below it in `block`, in a fixed
// order, and gives all of them the result. `scratch` holds N states for every thread.
template <class Reducer, int N>
WS_DEVICE void column_reduce(typename Reducer::State (&states)[N], const ColumnBlock& block,
                             typename Reducer::State* scratch) {
  if (block.down == 1) return;
  const int line = block.line_of(threadIdx.x);
  auto* mine = scratch + threadIdx.x;
  // Each round, the upper half of the remaining lines hands its states to the lower half.
  for (int lines = block.down; lines > 1;) {
    const int kept = (lines + 1) / 2;
    if (line >= kept && line < lines) {
#pragma unroll
      for (int i = 0; i < N; ++i) mine[i * blockDim.x] = states[i];
    }
    __syncthreads();
    if (line + kept < lines) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        states[i] = Reducer::merge(states[i], mine[i * blockDim.x + kept * block.across]);
      }
    }
    lines = kept;
  }
  if (line == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) mine[i * blockDim.x] = states[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) states[i] = (mine - line * block.across)[i * blockDim.x];
}

}  // namespace warpsmith
