#pragma once

#include "bindings/call.h"

namespace warpsmith::binding {

// Whether scaled_dot_product_attention would hand such a call to PyTorch. A model asks first, since
// the way there through the op takes longer than a small layer.
bool pytorch_attends(const Tensor& query, const Tensor& key, const Tensor& value,
                     const std::optional<Tensor>& mask, double dropout);

}  // namespace warpsmith::binding
