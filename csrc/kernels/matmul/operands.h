// From the caller's tensors to a Problem's operands.
#pragma once

#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// The plan's dtype and problem, less its tiling.
Selection<Plan> describe(const Args& args);

// Whether the operand's lines are adjacent elements from 16-byte boundaries. It has `rows` x K.
bool has_aligned_lines(const Plan& plan, const Operand& operand, int rows);

// Plans a copy of each operand that has no such lines or, with `along_k`, none along K.
void align_operands(Plan& plan, bool along_k);

}  // namespace warpsmith::matmul
