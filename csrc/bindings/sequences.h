// What the ops of linear attention share: packed sequences, and states that lie in slots.
#pragma once

#include "bindings/heads.h"
#include "bindings/layout.h"
#include "bindings/op.h"
#include "kernels/linear_attention/sequences.h"

namespace warpsmith::binding {

// Of `tokens`, which is [B, T, ...].
inline c10::SymInt sequence_count(const Tensor& tokens, const OptionalTensor& bounds) {
  return bounds ? bounds->sym_size(0) - 1 : tokens.sym_size(0);
}

inline const char* bounds_refusal(const Tensor& tokens, const OptionalTensor& bounds) {
  if (!bounds) return nullptr;
  if (const char* reason = indices_refusal(tokens, *bounds, 1)) return reason;
  const bool fits =
      may_equal(tokens.sym_size(0), 1) && TORCH_GUARD_OR_TRUE(bounds->sym_size(0).sym_gt(0));
  return fits ? nullptr : kShapesDiffer;
}

// A step's tokens as a batch: one for each sample or, if they are packed, all in one.
inline Tensor as_samples(const Tensor& tokens, const OptionalTensor& bounds) {
  return tokens.unsqueeze(bounds ? 0 : 1);
}

// It keeps alive the copies that the kernels may need.
class SequenceTable {
 public:
  SequenceTable(const Tensor& tokens, const OptionalTensor& bounds)
      : bounds_(bounds ? as_int32(*bounds) : Tensor()) {
    const int64_t count = bounds ? bounds->size(0) - 1 : tokens.size(0);
    if (std::max(count, tokens.size(1)) > linear_attention::kMostTokens)
      throw Declined{"there are more than 2^30 tokens or sequences"};
    sequences_ = {static_cast<int>(count), static_cast<int>(tokens.size(1)),
                  bounds ? bounds_.const_data_ptr<int>() : nullptr};
  }

  // Returns the states' memory, which the kernel then writes.
  void* use_slots(const Tensor& states, const Tensor& slots) {
    if (slots.size(0) != sequences_.count) throw Declined{kShapesDiffer};
    if (!states.is_contiguous()) throw Declined{"the states are not contiguous"};
    slots_ = slots.contiguous();
    sequences_.slots = slots_.const_data_ptr();
    sequences_.has_wide_slots = slots.dtype() == at::kLong;
    sequences_.slot_count = states.size(0);
    states.unsafeGetTensorImpl()->bump_version();
    return states.mutable_data_ptr();
  }

  const linear_attention::Sequences& get() const { return sequences_; }

 private:
  Tensor bounds_;
  Tensor slots_;
  linear_attention::Sequences sequences_;
};

// The tensor itself if its last axis is contiguous and, where its length allows that, in aligned
// packs of `pack` elements. Otherwise a copy that is.
inline Tensor in_packs(const Tensor& tensor, int64_t pack) {
  if (tensor.size(-1) % pack != 0) pack = 1;
  bool fits = (tensor.stride(-1) == 1 || tensor.size(-1) == 1) &&
              is_aligned(tensor.const_data_ptr(), static_cast<int>(pack * tensor.element_size()));
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim)
    fits = fits && (tensor.size(dim) == 1 || tensor.stride(dim) % pack == 0);
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

inline Tensor in_vectors(const Tensor& tensor) {
  return in_packs(tensor, kVectorBytes / tensor.element_size());
}

// Contiguous and aligned, or undefined.
inline Tensor dense_as(const OptionalTensor& tensor, at::ScalarType dtype) {
  return tensor ? in_vectors(tensor->to(dtype).contiguous()) : Tensor();
}

inline Tensor new_like(const Tensor& tensor) {
  return new_tensor(tensor.sizes(), tensor.scalar_type());
}

}  // namespace warpsmith::binding
