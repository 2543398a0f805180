// One product with quantised weights: which kernel takes it, and the copies that the kernel needs.
#pragma once

#include "bindings/op.h"
#include "kernels/projection/projection.h"

namespace warpsmith::binding {

// Why these are not the codes of a matrix, or of a stack of them, with `depth` columns; or null.
const char* codes_refusal(const Tensor& codes, const Tensor& groups, int64_t bits,
                          int64_t group_size, const c10::SymInt& depth, int64_t rank = 2);

projection::Format format_of(const Tensor& values, int64_t bits, int64_t group_size);

// Keeps alive any copies that the kernels need. It may be undefined.
struct ReadableCodes {
  Tensor codes;
  Tensor groups;

  ReadableCodes() = default;
  ReadableCodes(const Tensor& given_codes, const Tensor& given_groups);

  projection::Weight view() const { return {view_of(codes), view_of(groups)}; }
  Tensor unpacked(Call& call, const projection::Format& format, int64_t depth,
                  at::ScalarType dtype) const;
};

// As Product with a weight. Transposed, it is input @ weight + residual, and `columns` is the
// weight's depth.
struct QuantizedProduct {
  Tensor input;
  ReadableCodes weight;
  projection::Format format;
  int64_t columns = 0;
  bool transposed = false;
  Tensor residual;
  ReadableCodes up;
  Tensor bias;
  std::optional<Name> activation;

  Tensor run(Call& call) const;
};

}  // namespace warpsmith::binding
