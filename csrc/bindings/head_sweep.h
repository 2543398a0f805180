// One pass over the logits of an output head, a chunk of rows at a time. A chunk's logits are
// overwritten by their gradient, which goes straight into the two products that need it.
#pragma once

#include "bindings/op.h"

namespace warpsmith::binding {

// The gradients of the input, the weight and the bias.
using Wanted = std::array<bool, 3>;

// Gets a chunk's first row, and its logits.
using ChunkVisitor = c10::function_ref<void(int64_t, const Tensor&)>;

const char* head_refusal(const Tensor& input, const Tensor& weight, const OptionalTensor& bias);

// If any gradient is wanted, `visit` leaves the logits' in their place. It is called once even for
// no rows. Returns the gradients, or nothing(); the weight's and the bias's are float32.
TensorTriple sweep_head(Call& call, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, Wanted wanted, ChunkVisitor visit);

}  // namespace warpsmith::binding
