// One launch works on many tensors, whose addresses are among its arguments. So there is no table
// to copy to the GPU, and a CUDA graph can hold the launch.
#pragma once

#include <vector>

#include "core/portable.h"
#include "core/status.h"

namespace warpsmith {

// An Entry has a `count` of elements, of which a block takes `Elements`.
template <class Entry, int Elements>
struct Batch {
  // A kernel's arguments have 4 KiB.
  static constexpr int kMost = (4096 - 128) / (sizeof(Entry) + sizeof(int));

  Entry entries[kMost];
  int first_blocks[kMost];
  int count;

  // This block's entry, and the first of its elements there.
  WS_DEVICE const Entry& own(int64_t& begin) const {
    int index = 0;
#pragma unroll
    for (int jump = kMost > 64 ? 128 : 32; jump > 0; jump /= 2) {
      if (index + jump < count && first_blocks[index + jump] <= blockIdx.x) index += jump;
    }
    begin = int64_t{blockIdx.x - first_blocks[index]} * Elements;
    return entries[index];
  }

  // Calls launch(batch, its number of blocks) until all are taken.
  template <class Launch>
  static Status for_each(const std::vector<Entry>& all, Launch launch) {
    static_assert(kMost <= 256);
    for (auto next = all.begin(); next != all.end();) {
      Batch batch{};
      int blocks = 0;
      for (; batch.count < kMost && next != all.end(); ++batch.count, ++next) {
        batch.entries[batch.count] = *next;
        batch.first_blocks[batch.count] = blocks;
        blocks += static_cast<int>(ceil_div(next->count, Elements));
      }
      WS_RETURN_IF_FAILED(launch(batch, blocks));
    }
    return {};
  }
};

}  // namespace warpsmith
