// The autograd node that all ops share. A torch::autograd::Function for each would be a third of
// the binding's code, and of its time to compile.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>

#include "bindings/call.h"

namespace warpsmith::binding {

using Context = torch::autograd::AutogradContext;
using Gradients = torch::autograd::variable_list;

// From the results' gradients to one for each argument, up to the last that has one.
using Backward = Gradients (*)(Context&, const Gradients&);

// While the binding loads.
void register_backward(std::string_view op, Backward backward);

// Runs `forward` below autograd, and gives its results a node that runs the op's backward.
// `arguments` has a null for each argument that is no tensor.
Gradients record(std::string_view op, VariantName variant, at::ArrayRef<const Tensor*> arguments,
                 c10::function_ref<Gradients(Context&)> forward);

// A bit for each of the op's arguments that needs a gradient.
int64_t wanted_gradients(Context& context);
// The others become undefined.
Gradients only_wanted(Gradients gradients, int64_t wanted);

// The variant of the forward pass.
VariantName saved_variant(Context& context);

}  // namespace warpsmith::binding
