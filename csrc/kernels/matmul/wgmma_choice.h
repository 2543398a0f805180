// One way to run a product on the Hopper kernel, and what it is expected to cost.
#pragma once

#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {

// What becomes of the patches that do not fill a last wave.
enum class Tail : uint8_t {
  kWhole,
  kSliced,          // each is cut into equal slices
  kPaired,          // into two, for the blocks of a cluster; there is no other wave
  kShared,          // they are shared among all clusters
  kSharedWithWave,  // and with them the wave before, so that no tile has more than one helper
};

struct Choice {
  int shape = 0;
  int cluster_rows = 1;
  int cluster_columns = 1;
  bool shares_sm = false;
  bool swapped = false;
  Tail tail = Tail::kWhole;
  int slices = 1;

  bool has_equal_slices() const { return tail == Tail::kSliced || tail == Tail::kPaired; }
};

// A Schedule, before its divisors are worked out.
struct Shares {
  int clusters;
  int whole_patches;
  int shared_patches = 0;
  int span = 1;
  int quota = 1;

  int sharing_clusters() const {
    return static_cast<int>(ceil_div(int64_t{shared_patches} * span, quota));
  }
  Schedule schedule(bool paired) const {
    return {clusters, whole_patches, shared_patches * span, Divisor(span), Divisor(quota), paired};
  }
};

// How the choice's tail divides `patches` of `steps` each among `resident` clusters.
Shares shares_for(const Choice& choice, int patches, int steps, int resident);

// In microseconds. If the choice swaps the operands, `problem` has them swapped already.
WS_API double estimate(const Choice& choice, const Problem& problem, const SharedLayout& layout,
                       const Shares& shares, const DeviceFacts& facts);

}  // namespace warpsmith::matmul
