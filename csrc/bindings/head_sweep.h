// One pass over the logits of an output head, a chunk at a time. A chunk's logits are
// overwritten by their gradient, which goes straight into the two products that need it.
#pragma once

#include "bindings/op.h"

namespace warpsmith::binding {

// The gradients of the input, the weight and the bias.
using Wanted = std::array<bool, 3>;

// Gets a chunk's first row or class, and its logits.
using ChunkVisitor = c10::function_ref<void(int64_t, const Tensor&)>;

const char* head_refusal(const Tensor& input, const Tensor& weight, const OptionalTensor& bias);

// If any gradient is wanted, `visit` leaves the logits' in their place. It is called once even for
// no rows. Returns the gradients, or nothing(); the weight's and the bias's are float32.
TensorTriple sweep_head(Call& call, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, Wanted wanted, ChunkVisitor visit);

// All of them, for a matrix of inputs.
Tensor logits_of(Call& call, const Tensor& input, const Tensor& weight, const OptionalTensor& bias);

// As sweep_head by chunks of classes, for a `visit` that needs no whole rows. Each part of the
// weight's gradient is then finished by one product, so that it is never kept in float32. `visit`
// has the logits of the first `held_rows` already, so those of its chunk are left unwritten.
TensorTriple sweep_classes(Call& call, const Tensor& input, const Tensor& weight,
                           const OptionalTensor& bias, int64_t held_rows, Wanted wanted,
                           ChunkVisitor visit);

}  // namespace warpsmith::binding
