#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"
#include "core/tensor_view.h"

namespace warpsmith::verify {

void throw_if_failed(const Status& status);
std::shared_ptr<void> allocate_on_device(size_t bytes);
const char* name_of(DType dtype);

// A shape to test. Empty strides mean contiguous, and the offset counts elements.
struct Layout {
  Dims sizes;
  Dims strides;
  int64_t offset = 0;

  std::string describe() const;
};

// A tensor on the GPU in an allocation that ends with it, so that memcheck sees any overrun.
class Tensor {
 public:
  // Normal values times `scale`, or small whole numbers for raw bits.
  static Tensor random(DType dtype, const Layout& layout, double scale = 1);
  // A vector of int64, or else of float32.
  template <class T>
  static Tensor holding(const std::vector<T>& values) {
    Tensor tensor(sizeof(T) == 8 ? DType::kInt64 : DType::kFloat32,
                  {{static_cast<int64_t>(values.size())}});
    tensor.fill_from(values.data());
    return tensor;
  }
  // Contiguous, and filled with bits that no kernel should leave: NaN, or -1.
  static Tensor poisoned(DType dtype, const Dims& sizes);

  const TensorView& view() const { return view_; }
  void poison() const;
  // In row-major order, whatever the strides.
  std::vector<double> values() const;

 private:
  Tensor(DType dtype, const Layout& layout);
  void fill_from(const void* host) const;

  TensorView view_;
  std::shared_ptr<void> memory_;
};

}  // namespace warpsmith::verify
