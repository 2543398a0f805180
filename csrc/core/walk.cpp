#include "core/walk.h"

#include <limits>

namespace warpsmith {

void Walk::append(int64_t size, int64_t stride) {
  if (size == 1) return;
  if (!axes_.empty() && axes_.back().size * axes_.back().stride == stride) {
    axes_.back().size *= size;
  } else {
    axes_.push_back({size, stride});
  }
}

int64_t Walk::count() const {
  int64_t count = 1;
  for (const Axis& axis : axes_) count *= axis.size;
  return count;
}

bool Walk::strides_are_multiples_of(int64_t n) const {
  return std::all_of(axes_.begin(), axes_.end(), [n](Axis axis) { return axis.stride % n == 0; });
}

bool Walk::splits_into_packs(int64_t n) const {
  return axis(0).stride == 1 && axis(0).size % n == 0 && without(0).strides_are_multiples_of(n);
}

Walk Walk::without(int i) const {
  Walk rest;
  for (int other = 0; other < rank(); ++other) {
    if (other != i) rest.append(axes_[other].size, axes_[other].stride);
  }
  return rest;
}

Indexer Walk::indexer() const {
  Indexer indexer;
  if (axes_.empty()) return indexer;
  indexer.inner_axes = rank() - 1;
  indexer.outer_stride = axes_.back().stride;
  for (int i = 0; i < indexer.inner_axes; ++i) {
    indexer.sizes[i] = Divisor(axes_[i].size);
    indexer.strides[i] = axes_[i].stride;
  }
  return indexer;
}

RunIndexer Walk::run_indexer() const {
  const Axis run = axis(0);
  const Axis next = axis(1);
  return {Divisor(run.size), run.stride, without(0).indexer(), Divisor(run.size * next.size),
          next.stride - (run.size - 1) * run.stride};
}

DimOrder logical_order(int rank) {
  DimOrder order;
  for (int dim = rank - 1; dim >= 0; --dim) order.push_back(dim);
  return order;
}

DimOrder memory_order(const TensorView& view) {
  const auto key = [&](int dim) {
    const int64_t stride = view.strides[dim];
    return std::pair(stride == 0 ? std::numeric_limits<int64_t>::max() : stride, -dim);
  };
  DimOrder order = logical_order(view.rank());
  std::sort(order.begin(), order.end(), [&](int a, int b) { return key(a) < key(b); });
  return order;
}

Walk walk_of(const TensorView& view, const DimOrder& order) {
  Walk walk;
  for (const int dim : order) walk.append(view.sizes[dim], view.strides[dim]);
  return walk;
}

StridedSource strided_source(const TensorView& view, const Walk& walk) {
  const int width = vector_width(view.dtype);
  VectorFit fit = VectorFit::kNone;
  if (walk.axis(0).stride == 0 && (walk.rank() == 1 || walk.axis(0).size % width == 0)) {
    fit = VectorFit::kRepeated;
  } else if (is_aligned(view.data, kVectorBytes) && walk.is_dense()) {
    fit = VectorFit::kDense;
  } else if (is_aligned(view.data, kVectorBytes) && walk.splits_into_packs(width)) {
    fit = VectorFit::kAligned;
  }
  const bool short_runs = fit == VectorFit::kNone && walk.axis(0).size < int64_t{kWarpSize} * width;
  return {view.data, fit, short_runs, view.span(), walk.run_indexer()};
}

}  // namespace warpsmith
