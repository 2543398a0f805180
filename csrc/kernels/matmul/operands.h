// From the caller's tensors to a Problem's operands.
#pragma once

#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// The plan's dtype and problem, less its tiling.
Selection<Plan> describe(const Args& args);

// Whether the operand's lines are adjacent elements from 16-byte boundaries. It has `rows` x K.
bool has_aligned_lines(const Plan& plan, const Operand& operand, int rows);

// What a kernel needs of the lines, beyond that. cp.async reads all of a vector that it takes in
// part.
enum class Lines : uint8_t { kAny, kWholeVectors, kAlongK };

// Plans a copy of each operand that has no such lines.
void align_operands(Plan& plan, Lines needed);

}  // namespace warpsmith::matmul
