#pragma once

#include "core/portable.h"

namespace warpsmith {

// A contiguous tensor seen as [count, length, inner] and reduced along `length`, where one slab of
// length * inner elements is so small that a block stages several in shared memory.
struct Slabs {
  int64_t count = 0;
  int length = 0;
  int inner = 1;
  int per_block = 1;

  WS_HOST_DEVICE int elements() const { return length * inner; }
  WS_HOST_DEVICE int64_t blocks() const { return ceil_div(count, per_block); }
  WS_HOST_DEVICE int in_block(int64_t block) const {
    return static_cast<int>(smaller<int64_t>(per_block, count - block * per_block));
  }
  // Where a block's row number `row` starts among the elements that the block staged.
  WS_HOST_DEVICE int row_start(int row) const {
    return inner == 1 ? row * length : row / inner * elements() + row % inner;
  }
  // Shared memory for one block's slabs, with the room that stage_in() needs.
  WS_HOST_DEVICE int staging_bytes(int element_bytes) const {
    const int64_t bytes = int64_t{per_block} * elements() * element_bytes;
    return static_cast<int>(round_up(bytes, kVectorBytes)) + kVectorBytes;
  }
};

// Slabs for blocks of `threads` that stage about `target` elements each, and the lanes, a power of
// two, that then share a row so that every thread has work.
struct StagedConfig {
  Slabs slabs;
  int lanes = 1;
};

constexpr StagedConfig staged_config(int64_t count, int length, int inner, int threads,
                                     int target) {
  StagedConfig config;
  while (config.lanes < kWarpSize && threads / config.lanes * length > target) config.lanes *= 2;
  const int rows_a_round = threads / config.lanes;
  const int rounds = larger(1, target / (rows_a_round * length));
  config.slabs = {count, length, inner, larger(1, rounds * rows_a_round / inner)};
  return config;
}

}  // namespace warpsmith
