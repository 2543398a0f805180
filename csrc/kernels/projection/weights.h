// What selection asks of a weight, here and in kernels/quantized.
#pragma once

#include "kernels/projection/projection.h"

namespace warpsmith::projection {

inline constexpr int64_t kLargest = 1 << 28;  // of a dimension
inline constexpr int kOneGroup = 30;          // the group_shift of whole rows

bool is_matrix(const TensorView& view);
// Whether each row begins on a 16-byte boundary.
bool in_vectors(const TensorView& view);
int64_t row_bytes(int bits, int64_t depth);
const char* weight_refusal(const Weight& weight, const Format& format, int64_t depth);
Rows rows_of(const Weight& weight, int bits);
// The group size's logarithm. It is negative if the kernels have no such groups.
int group_shift(const Format& format, int64_t depth);

}  // namespace warpsmith::projection
