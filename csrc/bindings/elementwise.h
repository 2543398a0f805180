#pragma once

#include "bindings/layout.h"
#include "kernels/elementwise/elementwise.h"

namespace warpsmith::binding {

// The inputs are broadcast and converted to match the outputs, which are newly allocated alike.
void run_elementwise(Call& call, const elementwise::Formula& formula, Tensors inputs,
                     Tensors outputs);

}  // namespace warpsmith::binding
