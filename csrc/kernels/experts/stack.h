// What selection asks of a stack of weights.
#pragma once

#include "kernels/experts/grouped.h"

namespace warpsmith::experts {

// Of a stack whose rows each have `depth` weights.
const char* stack_refusal(const Stack& stack, DType dtype, int64_t depth);

// All its rows as one matrix, if they are evenly spaced.
std::optional<projection::Weight> as_matrix(const Stack& stack);

}  // namespace warpsmith::experts
