// A matrix for each expert, plain or quantised, and its products with sorted rows.
#pragma once

#include "bindings/op.h"
#include "kernels/experts/grouped.h"

namespace warpsmith::binding {

// The tensor itself if it is contiguous and aligned, or else such a copy. It may be undefined.
Tensor aligned_dense(const Tensor& tensor);

struct ExpertStack {
  Tensor values;  // [experts, N, K], or their codes
  Tensor groups;  // if quantised
  int64_t group_size = 0;
  Tensor bias;

  ExpertStack(Tensor given_values, const OptionalTensor& given_groups, int64_t given_group_size,
              const OptionalTensor& given_bias)
      : values(std::move(given_values)),
        groups(given_groups.value_or(Tensor())),
        group_size(given_group_size),
        bias(given_bias.value_or(Tensor())) {}

  // Why it cannot multiply rows of `depth` elements like those of `input`, or null.
  const char* refusal(const Tensor& input, const c10::SymInt& depth) const;
  // With copies of whatever the tensor cores' kernels cannot read in place.
  ExpertStack readable() const;
  experts::Stack view() const;

  // The arguments point into this, which must outlive them.
  experts::ProductArgs product(const Tensor& input, const Tensor& sizes,
                               const Tensor& output) const;
  // grad @ weight
  experts::ProductArgs input_gradient(const Tensor& grad, const Tensor& sizes,
                                      const Tensor& output) const;
  // Transposed if the weight is.
  Tensor empty_gradient() const;
};

}  // namespace warpsmith::binding
