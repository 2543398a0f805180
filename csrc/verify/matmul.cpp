#include "kernels/matmul/matmul.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

enum class Fusion : uint8_t { kNone, kBias, kLinear, kGated };

// Operands have one dimension of batches. Each is row-major, or transposed.
struct Shape {
  int64_t batches, m, n, k;
  bool transposed_a;
  bool transposed_b;
  Fusion fusion = Fusion::kNone;
  Activation activation = Activation::kSilu;
  int64_t offset = 0;
};

Layout matrices(const Shape& shape, int64_t rows, int64_t columns, bool transposed) {
  return {{shape.batches, rows, columns},
          {rows * columns, transposed ? 1 : columns, transposed ? rows : 1},
          shape.offset};
}

double activate(Activation activation, double x) {
  if (activation == Activation::kRelu) return larger(x, 0.0);
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kGelu) return x * std::erfc(-x / std::sqrt(2.0)) / 2;
  return x / (1 + std::exp(-std::sqrt(8 / std::acos(-1.0)) * (x + 0.044715 * x * x * x)));
}

// Each sum's atol is `precision` times the sum of its terms' magnitudes.
Expected product(const Shape& shape, const Tensor& left, const Tensor& right, double precision) {
  const std::vector<double> a = left.values();
  const std::vector<double> b = right.values();
  Expected sums{std::vector<double>(shape.batches * shape.m * shape.n), {}};
  sums.atols = sums.values;
  for (int64_t row = 0; row < shape.batches * shape.m; ++row) {
    for (int64_t k = 0; k < shape.k; ++k) {
      const double* line = &b[(row / shape.m * shape.k + k) * shape.n];
      for (int64_t column = 0; column < shape.n; ++column) {
        const double term = a[row * shape.k + k] * line[column];
        sums.values[row * shape.n + column] += term;
        sums.atols[row * shape.n + column] += precision * std::abs(term);
      }
    }
  }
  return sums;
}

void check_product(Checker& checker, DType dtype, const Shape& shape, bool tf32) {
  const Dims sizes{shape.batches, shape.m, shape.n};
  const Layout of_a = matrices(shape, shape.m, shape.k, shape.transposed_a);
  const Layout of_b = matrices(shape, shape.k, shape.n, shape.transposed_b);
  const Tensor a = Tensor::random(dtype, of_a, 0.5);
  const Tensor b = Tensor::random(dtype, of_b, 0.5);
  const Tensor up = Tensor::random(dtype, of_b, 0.5);
  const Tensor bias = Tensor::random(dtype, {{shape.n}});
  const Tensor residual = Tensor::random(dtype, {sizes});
  const double precision = tf32 ? 0x1p-10 : 8 * kFloatEpsilon;
  const bool gated = shape.fusion == Fusion::kGated;

  Output output{Tensor::poisoned(dtype, sizes), product(shape, a, b, precision)};
  matmul::Args args{a.view(), b.view(), output.tensor.view()};
  args.allow_tf32 = tf32;
  Case test{tf32 ? "matmul, TF32 allowed" : "matmul", dtype,
            of_a.describe() + " by " + of_b.describe(),
            shape.batches * shape.m * shape.n * shape.k + 1};
  if (shape.fusion == Fusion::kBias) {
    const std::vector<double> biases = bias.values();
    for (size_t i = 0; i < output.expected.values.size(); ++i) {
      output.expected.values[i] += biases[i % shape.n];
      output.expected.atols[i] += kFloatEpsilon * std::abs(biases[i % shape.n]);
    }
    args.bias = bias.view().data;
  } else if (shape.fusion != Fusion::kNone) {
    Output kept{Tensor::poisoned(dtype, {gated ? 2 : 1, shape.batches, shape.m, shape.n})};
    const Expected ups = gated ? product(shape, a, up, precision) : Expected();
    const std::vector<double> biases = bias.values();
    const std::vector<double> residuals = residual.values();
    for (size_t i = 0; i < output.expected.values.size(); ++i) {
      double& value = output.expected.values[i];
      double& atol = output.expected.atols[i];
      kept.expected.add(gated ? value : value + biases[i % shape.n], atol);
      const double activated = activate(shape.activation, kept.expected.values[i]);
      atol = 2 * atol + ulp(dtype, activated) + 4 * kFloatEpsilon;
      value = gated ? activated * ups.values[i] : activated + residuals[i];
      if (gated)
        atol = atol * (std::abs(ups.values[i]) + ups.atols[i]) + std::abs(activated) * ups.atols[i];
    }
    for (size_t i = 0; i < ups.values.size(); ++i) kept.expected.add(ups.values[i], ups.atols[i]);
    args.activation = shape.activation;
    args.kept = kept.tensor.view().data;
    if (gated) args.up = up.view();
    args.bias = gated ? nullptr : bias.view().data;
    args.residual = gated ? nullptr : residual.view().data;
    test.function = std::string(gated ? "gated_linear" : "linear") + (tf32 ? ", TF32" : "");
    test.outputs.push_back(kept);
  }
  test.outputs.push_back(output);
  // Under racecheck, the first steps would take minutes on the larger shapes.
  using matmul::Variant;
  const bool is_small = test.elements < 1'000'000 && shape.k < 200;
  checker.check(test, args, matmul::kVariants,
                is_small         ? Variant::kNaive
                : shape.k < 2000 ? Variant::kPipelined
                                 : Variant::kWgmma);
}

void check_matmul(Checker& checker) {
  const Shape shapes[] = {{1, 1, 1, 1, false, false},
                          {1, 5, 7, 0, false, true, Fusion::kLinear},
                          {1, 136, 200, 136, false, false},
                          {2, 136, 72, 72, false, true},
                          {1, 264, 136, 72, true, false},
                          {3, 40, 168, 136, true, true},
                          {3, 40, 168, 136, false, false, Fusion::kBias},
                          {40, 77, 256, 24, false, true, Fusion::kBias},
                          {1, 20, 75, 1096, false, true, Fusion::kBias},
                          {1, 131, 141, 45, false, true, Fusion::kLinear, Activation::kGelu, 1},
                          {2, 67, 45, 33, true, false, Fusion::kLinear, Activation::kRelu},
                          {1, 136, 392, 72, false, true, Fusion::kLinear, Activation::kGeluTanh},
                          {1, 136, 200, 136, false, true, Fusion::kGated},
                          {1, 70, 75, 50, false, false, Fusion::kGated, Activation::kGelu},
                          {1, 40, 48, 1096, false, true, Fusion::kLinear},
                          {1, 24, 72, 1096, true, false, Fusion::kGated},
                          {1, 1, 203, 520, false, true, Fusion::kLinear},
                          {2, 7, 44, 520, false, true, Fusion::kGated},
                          {1, 16, 40, 8200, false, true},
                          {70, 128, 256, 24, false, true, Fusion::kLinear}};
  for (const Shape& shape : shapes) {
    for (const DType dtype : kFloatingTypes) check_product(checker, dtype, shape, false);
    check_product(checker, DType::kFloat32, shape, true);
  }
}

const Family kFamily("matmul", check_matmul);

}  // namespace
}  // namespace warpsmith::verify
