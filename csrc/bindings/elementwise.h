#pragma once

#include "bindings/layout.h"
#include "kernels/elementwise/elementwise.h"

namespace warpsmith::binding {

inline constexpr const char* kUnknownActivation = "the activation is not known";
std::optional<Activation> find_activation(std::string_view name);

// The inputs are broadcast and converted to match the outputs, which are newly allocated alike.
void run_elementwise(Call& call, const elementwise::Formula& formula, Tensors inputs,
                     Tensors outputs);

// Ops of this family, through the dispatcher, for other families' autograd and autocast.
// activation(input), times `up` if that is defined.
Tensor activate(const Tensor& input, const Tensor& up, std::string_view activation);
Tensor activation_gradient(const Tensor& grad, const Tensor& input, std::string_view activation);
std::tuple<Tensor, Tensor> gate_gradients(const Tensor& grad, const Tensor& gate, const Tensor& up,
                                          std::string_view activation);
Tensor add_tensors(const Tensor& input, const Tensor& other);

}  // namespace warpsmith::binding
