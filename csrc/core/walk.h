// Shapes reduced to what a kernel needs: the fewest axes that visit the same elements in order.
#pragma once

#include "core/indexer.h"
#include "core/tensor_view.h"

namespace warpsmith {

struct Axis {
  int64_t size;
  int64_t stride;

  bool operator==(const Axis& other) const { return size == other.size && stride == other.stride; }
};

// Axes, fastest first. Those of size 1 are dropped, and neighbours that continue each other in
// memory are merged, so a contiguous tensor of any rank is one axis.
class WS_API Walk {
 public:
  // Adds an axis that moves more slowly than all before it.
  void append(int64_t size, int64_t stride);

  int rank() const { return axes_.size(); }
  // Past the last axis: size 1, stride 1.
  Axis axis(int i) const { return i < rank() ? axes_[i] : Axis{1, 1}; }
  int64_t count() const;
  bool is_dense() const { return rank() <= 1 && axis(0).stride == 1; }
  bool fits_indexer() const { return rank() <= kMaxAxes; }
  bool strides_are_multiples_of(int64_t n) const;
  // Whether it divides into aligned groups of `n` adjacent elements.
  bool splits_into_packs(int64_t n) const;
  Walk without(int i) const;
  bool operator!=(const Walk& other) const { return axes_ != other.axes_; }

  // These two need fits_indexer().
  Indexer indexer() const;
  RunIndexer run_indexer() const;

 private:
  SmallVector<Axis, kMaxRank> axes_;
};

using DimOrder = SmallVector<int, kMaxRank>;

// Dimensions from the last to the first, the order of a contiguous tensor.
WS_API DimOrder logical_order(int rank);
// Dimensions from the smallest stride to the largest. Broadcast ones, of stride 0, come last.
WS_API DimOrder memory_order(const TensorView& view);
WS_API Walk walk_of(const TensorView& view, const DimOrder& order);
WS_API StridedSource strided_source(const TensorView& view, const Walk& walk);

}  // namespace warpsmith
