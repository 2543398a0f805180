// Products in fp8, for the ops that round their input on the way.
#pragma once

#include "bindings/op.h"
#include "kernels/matmul/matmul.h"

namespace warpsmith::binding {

// The codes are [rows, K], padded with zeros. The scales are [rows, 1 or K's runs of 128], as
// float32 or as its bits.
struct Fp8Matrix {
  Tensor codes;
  Tensor scales;
};

// With a scale for each row or, if `by_run`, for each 1 x 128.
Fp8Matrix round_to_fp8(Call& call, const Tensor& matrix, bool by_run);

// Undefined tensors are absent.
struct Fp8Product {
  Fp8Matrix input;
  Fp8Matrix weight;
  Fp8Matrix up;
  Tensor bias;      // contiguous
  Tensor residual;  // laid out as the output
  std::optional<Activation> activation;

  void run(Call& call, const Tensor& output) const;
};

// The matrix with rows of whole, aligned vectors: itself, or a copy padded with zeros.
Tensor in_whole_vectors(const Tensor& matrix);

}  // namespace warpsmith::binding
