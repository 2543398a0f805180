#include "core/tensor_view.h"

namespace warpsmith {

TensorView TensorView::contiguous(void* data, DType dtype, const Dims& sizes) {
  TensorView view{data, dtype, sizes, sizes};
  int64_t stride = 1;
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    view.strides[dim] = stride;
    stride *= larger<int64_t>(sizes[dim], 1);
  }
  return view;
}

int64_t TensorView::count() const {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

int64_t TensorView::span() const {
  if (count() == 0) return 0;
  int64_t last = 0;
  for (int dim = 0; dim < rank(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return last + 1;
}

bool TensorView::is_contiguous() const {
  int64_t stride = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1 && strides[dim] != stride) return count() == 0;
    stride *= sizes[dim];
  }
  return true;
}

}  // namespace warpsmith
