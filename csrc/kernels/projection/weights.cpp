#include "kernels/projection/weights.h"

namespace warpsmith::projection {

bool is_matrix(const TensorView& view) {
  return view.rank() == 2 && (view.strides[1] == 1 || view.sizes[1] <= 1 || view.count() == 0);
}

bool in_vectors(const TensorView& view) {
  if (view.count() == 0) return true;
  return is_aligned(view.data, kVectorBytes) &&
         (view.sizes[0] <= 1 || view.strides[0] % vector_width(view.dtype) == 0);
}

int64_t row_bytes(int bits, int64_t depth) {
  return bits >= 16 ? bits / 8 * depth : round_up(depth, kUnitDepth) * bits / 8;
}

const char* weight_refusal(const Weight& weight, const Format& format, int64_t depth) {
  const TensorView& values = weight.values;
  if (!is_matrix(values) ||
      values.sizes[1] * size_of(values.dtype) != row_bytes(format.bits, depth))
    return "a weight is not a matrix with contiguous rows of the input's length";
  if (larger(values.sizes[0], depth) > kLargest) return "a dimension has more than 2^28 entries";
  if (!in_vectors(values) || row_bytes(format.bits, depth) % kVectorBytes != 0)
    return "a weight's rows are not whole, aligned 16-byte vectors";
  if (format.is_fp8 && format.bits != 8) return "fp8 codes have 8 bits";
  if (format.bits >= 16) return nullptr;
  if ((format.bits != 4 && format.bits != 8) || format.group_size <= 0 ||
      format.group_size % 8 != 0) {
    return "the codes are not of 4 or 8 bits, in groups of a multiple of 8";
  }
  const bool fits =
      is_matrix(weight.groups) && weight.groups.dtype == DType::kBits32 &&
      weight.groups.sizes == Dims{values.sizes[0], ceil_div(depth, format.group_size)};
  return fits ? nullptr : "the groups do not fit the codes";
}

Rows rows_of(const Weight& weight, int bits) {
  return {static_cast<const char*>(weight.values.data),
          weight.values.strides[0] * size_of(weight.values.dtype),
          static_cast<const uint32_t*>(weight.groups.data),
          bits >= 16 ? 0 : weight.groups.strides[0],
          weight.bias,
          static_cast<int>(weight.values.sizes[0])};
}

int group_shift(const Format& format, int64_t depth) {
  if (format.bits >= 16 || format.group_size >= depth) return kOneGroup;
  for (int shift = 5; shift < kOneGroup; ++shift) {
    if (format.group_size == int64_t{1} << shift) return shift;
  }
  return -1;
}

}  // namespace warpsmith::projection
