#pragma once

#include "bindings/call.h"

namespace warpsmith::binding {

// The gradient of a tensor of `sizes` that was broadcast to the shape of `grad`.
Tensor sum_to_sizes(const Tensor& grad, c10::SymIntArrayRef sizes);

}  // namespace warpsmith::binding
