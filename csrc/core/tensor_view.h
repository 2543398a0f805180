#pragma once

#include "core/dtype.h"
#include "core/small_vector.h"

namespace warpsmith {

inline constexpr int kMaxRank = 64;
using Dims = SmallVector<int64_t, kMaxRank>;

// Device memory with a shape. Strides count elements and are never negative.
struct WS_API TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims sizes;
  Dims strides;

  static TensorView contiguous(void* data, DType dtype, const Dims& sizes);

  int rank() const { return sizes.size(); }
  int64_t count() const;
  // Elements from the first to just past the last one in memory.
  int64_t span() const;
  bool is_contiguous() const;
};

}  // namespace warpsmith
