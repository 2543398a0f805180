// Tensors as the attention kernels want them.
#pragma once

#include "bindings/layout.h"
#include "bindings/op.h"
#include "kernels/attention/attention.h"

namespace warpsmith::binding {

using OptionalScale = std::optional<double>;
using OptionalWindow = std::optional<int64_t>;

// The tensor itself, or a copy if that has contiguous or aligned heads where it does not.
inline Tensor with_whole_heads(const Tensor& tensor) {
  const int64_t per_vector = kVectorBytes / tensor.element_size();
  int64_t bits = 0;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim)
    bits |= tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
  const bool is_aligned_enough =
      tensor.size(-1) % per_vector != 0 ||
      (bits % per_vector == 0 && is_aligned(tensor.const_data_ptr(), kVectorBytes));
  if ((tensor.stride(-1) == 1 || tensor.size(-1) <= 1) && is_aligned_enough) return tensor;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

// With its dimensions in this order; -1 is a new one of size 1.
inline TensorView rearranged(const Tensor& tensor, std::initializer_list<int> order) {
  const TensorView view = view_of(tensor);
  TensorView result{view.data, view.dtype};
  for (const int dim : order) {
    result.sizes.push_back(dim < 0 ? 1 : view.sizes[dim]);
    result.strides.push_back(dim < 0 ? 0 : view.strides[dim]);
  }
  return result;
}

inline float scale_for(const Tensor& query, OptionalScale scale) {
  const auto width = static_cast<double>(std::max<int64_t>(query.size(-1), 1));
  return static_cast<float>(scale.value_or(1 / std::sqrt(width)));
}

inline const char* heads_refusal(const Tensor& query, const Tensor& key, const Tensor& value,
                                 OptionalScale scale, OptionalWindow window, bool is_fp8 = false) {
  if (!is_kernel_float(query.scalar_type())) return kNotKernelFloat;
  for (const Tensor* other : {&key, &value}) {
    if (other->device() != query.device()) return kDifferentDevices;
    if (other->dtype() != (is_fp8 ? at::kFloat8_e4m3fn : query.scalar_type()))
      return "the tensors have different dtypes";
  }
  if (query.dim() < 2 || key.dim() < 2 || key.dim() != value.dim() ||
      !may_equal(query.sym_size(-1), key.sym_size(-1)) ||
      !may_equal(key.sym_sizes().slice(0, key.dim() - 1),
                 value.sym_sizes().slice(0, key.dim() - 1))) {
    return "the keys and the values differ in shape, or do not fit the queries";
  }
  for (const Tensor* tensor : {&key, &value}) {
    if (TORCH_GUARD_OR_FALSE(tensor->sym_size(-1).sym_gt(attention::kWidestHead)))
      return "the head size is above 256";
  }
  if (scale && !(*scale > attention::kLeastScale && *scale < 1 / attention::kLeastScale))
    return "the scale is not positive and finite";
  return window && *window < 1 ? "the window is empty" : nullptr;
}

inline const char* scores_refusal(const Tensor& query, const c10::SymInt& heads,
                                  OptionalScale softcap, const OptionalTensor& sinks) {
  if (softcap && !(*softcap > attention::kLeastScale && *softcap < 1 / attention::kLeastScale))
    return "the soft cap is not positive and finite";
  if (sinks && (sinks->dim() != 1 || !may_equal(sinks->sym_size(0), heads))) return kShapesDiffer;
  return refusal_beside(query, sinks);
}

inline bool may_share_heads(const c10::SymInt& heads, const c10::SymInt& key_heads) {
  return may_equal(heads, key_heads) ||
         (TORCH_GUARD_OR_TRUE(key_heads.sym_gt(0)) && may_equal(heads % key_heads, 0));
}

inline const char* indices_refusal(const Tensor& first, const Tensor& indices, int64_t rank) {
  if (indices.device() != first.device()) return kDifferentDevices;
  if (indices.dtype() != at::kInt && indices.dtype() != at::kLong)
    return "the indices are not int32 or int64";
  return indices.dim() == rank ? nullptr : kShapesDiffer;
}

// Contiguous. An index too large for 32 bits stays out of range.
inline Tensor as_int32(const Tensor& indices) {
  if (indices.dtype() == at::kInt) return indices.contiguous();
  return indices.clamp(-1, std::numeric_limits<int>::max()).to(at::kInt).contiguous();
}

}  // namespace warpsmith::binding
