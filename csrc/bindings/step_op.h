// What the private ops of the engine's steps share. None has gradients.
#pragma once

#include "bindings/op.h"

namespace warpsmith::binding {

// Declines unless the kernels can take the tensor through a bare pointer.
template <class T = void>
T* dense_data(const Tensor& tensor, const Tensor& beside, at::ScalarType dtype, Ints sizes) {
  if (tensor.device() != beside.device() || tensor.dtype() != dtype || tensor.sizes() != sizes ||
      !tensor.is_contiguous()) {
    throw Declined{"a tensor is not contiguous, or not of the wanted device, dtype and shape"};
  }
  return static_cast<T*>(view_of(tensor).data);
}

template <class Self, class Signature>
struct StepOp : Op<Self, Signature> {
  static constexpr bool kDifferentiable = false;
  // They are never traced, so run() checks the tensors as it takes them.
  template <class... Any>
  static const char* refusal(const Any&... /*arguments*/) {
    return nullptr;
  }
};

}  // namespace warpsmith::binding
