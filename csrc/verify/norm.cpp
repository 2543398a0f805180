#include "kernels/norm/norm.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

constexpr double kEpsilon = 1e-5;

// Rows of a matrix, normalised on the host.
struct Normalised {
  std::vector<double> values;
  std::vector<float> statistics;

  Normalised(const std::vector<double>& x, size_t width, bool centred) {
    const auto count = static_cast<double>(width);
    for (size_t start = 0; start < x.size(); start += width) {
      double mean = 0;
      double variance = 0;
      for (size_t i = 0; centred && i < width; ++i) mean += x[start + i] / count;
      for (size_t i = 0; i < width; ++i) variance += std::pow(x[start + i] - mean, 2) / count;
      const double inverse = 1 / std::sqrt(variance + kEpsilon);
      for (size_t i = 0; i < width; ++i) values.push_back((x[start + i] - mean) * inverse);
      statistics.insert(statistics.end(), {static_cast<float>(mean), static_cast<float>(inverse)});
    }
  }

  // Of each element of a row, from the rounding of its statistics.
  double error(size_t row) const {
    return 16 * kFloatEpsilon * (1 + std::abs(statistics[2 * row]) * statistics[2 * row + 1]);
  }
};

struct NormCase {
  bool centred;
  bool adds;
  DType dtype;
  Layout layout;

  // Float32 weights go with the residual, so that both kinds are met.
  Tensor parameter() const {
    return Tensor::random(adds ? DType::kFloat32 : dtype, {{layout.sizes[1]}});
  }
  std::string name() const {
    return std::string(adds ? "add_" : "") + (centred ? "layer_norm" : "rms_norm");
  }
};

rows::Parameter parameter_of(const Tensor& tensor) {
  return {tensor.view().data, tensor.view().dtype == DType::kFloat32};
}

void check_forward(Checker& checker, const NormCase& test) {
  const size_t width = test.layout.sizes[1];
  const Tensor input = Tensor::random(test.dtype, test.layout, 3);
  const Tensor weight = test.parameter();
  const Tensor bias = test.parameter();
  Output output{Tensor::poisoned(test.dtype, test.layout.sizes)};
  Output sum{Tensor::poisoned(test.dtype, test.layout.sizes)};
  Output statistics{Tensor::poisoned(DType::kFloat32, {test.layout.sizes[0], 2})};
  norm::Args args{test.centred, {input.view()}, output.tensor.view(), parameter_of(weight)};
  args.epsilon = kEpsilon;
  args.statistics = static_cast<norm::Statistics*>(statistics.tensor.view().data);
  if (test.centred) args.bias = parameter_of(bias);

  std::vector<double> x = input.values();
  if (test.adds) {
    // The input is its own residual, so that the sum is exact.
    args.inputs.push_back(input.view());
    args.sum = sum.tensor.view().data;
    for (double& value : x) sum.expected.add(value *= 2, 0);
  }
  const Normalised normed(x, width, test.centred);
  const std::vector<double> weights = weight.values();
  const std::vector<double> biases = bias.values();
  for (size_t i = 0; i < x.size(); ++i) {
    const double scale = weights[i % width];
    output.expected.add(
        normed.values[i] * scale + (test.centred ? biases[i % width] : 0),
        normed.error(i / width) * (1 + std::abs(normed.values[i])) * std::abs(scale));
  }
  for (size_t i = 0; i < normed.statistics.size(); ++i) {
    statistics.expected.add(normed.statistics[i],
                            normed.error(i / 2) * (4 + std::abs(normed.statistics[i])));
  }
  Case checked{
      test.name(), test.dtype, test.layout.describe(), input.view().count(), {output, statistics}};
  if (test.adds) checked.outputs.push_back(sum);
  checker.check(checked, args, norm::kVariants);
}

void check_backward(Checker& checker, const NormCase& test) {
  const Dims& sizes = test.layout.sizes;
  const size_t width = sizes[1];
  const Tensor grad = Tensor::random(test.dtype, {sizes});
  const Tensor input = Tensor::random(test.dtype, test.layout, 3);
  const Tensor addend = Tensor::random(test.dtype, {sizes});
  const Tensor weight = test.parameter();
  const Normalised normed(input.values(), width, test.centred);
  const Tensor statistics = Tensor::holding(normed.statistics);
  const std::vector<double> zeros(width);
  Output of_input{Tensor::poisoned(test.dtype, sizes)};
  Output of_weight{Tensor::poisoned(weight.view().dtype, {sizes[1]}), {zeros, zeros}};
  Output of_bias{Tensor::poisoned(weight.view().dtype, {sizes[1]}), {zeros, zeros}};

  const std::vector<double> g = grad.values();
  const std::vector<double> direct = addend.values();
  const std::vector<double> weights = weight.values();
  for (size_t start = 0; start < g.size(); start += width) {
    const double* n = &normed.values[start];
    const double error = normed.error(start / width);
    const double inverse = normed.statistics[start / width * 2 + 1];
    double mean = 0;
    double along = 0;
    double largest = 0;
    for (size_t i = 0; i < width; ++i) {
      const double scaled = g[start + i] * weights[i];
      mean += test.centred ? scaled / static_cast<double>(width) : 0;
      along += scaled * n[i] / static_cast<double>(width);
      largest = larger(largest, std::abs(scaled));
    }
    for (size_t i = 0; i < width; ++i) {
      of_input.expected.add((g[start + i] * weights[i] - mean - n[i] * along) * inverse +
                                (test.adds ? direct[start + i] : 0),
                            error * inverse * largest * (1 + std::abs(n[i])));
      of_weight.expected.values[i] += g[start + i] * n[i];
      of_weight.expected.atols[i] += error * std::abs(g[start + i]) * (1 + std::abs(n[i]));
      of_bias.expected.values[i] += g[start + i];
      of_bias.expected.atols[i] += 8 * kFloatEpsilon * std::abs(g[start + i]);
    }
  }

  norm::GradientArgs args{test.centred,
                          {grad.view(), input.view()},
                          of_input.tensor.view(),
                          static_cast<const norm::Statistics*>(statistics.view().data),
                          parameter_of(weight),
                          test.adds ? addend.view().data : nullptr,
                          {of_weight.tensor.view().data, weight.view().dtype}};
  Case checked{test.name() + " backward",
               test.dtype,
               test.layout.describe(),
               grad.view().count(),
               {of_input, of_weight}};
  if (test.centred) {
    args.of_bias = {of_bias.tensor.view().data, weight.view().dtype};
    checked.outputs.push_back(of_bias);
  }
  checker.check(checked, args, norm::kGradientKernels);
}

void check_norm(Checker& checker) {
  const Layout layouts[] = {{{5, 1}},
                            {{700, 3}},
                            {{70, 8}},
                            {{301, 24}, {32, 1}},
                            {{37, 128}},
                            {{37, 197}},
                            {{9, 46}, {50, 1}, 1},
                            {{9, 300}, {0, 2}},
                            {{300, 1040}},
                            {{3, 3001}},
                            {{2, 8192}},
                            {{2, 50257}}};
  for (const bool centred : {false, true}) {
    for (const bool adds : {false, true}) {
      for (const DType dtype : kFloatingTypes) {
        for (const Layout& layout : layouts) {
          check_forward(checker, {centred, adds, dtype, layout});
          check_backward(checker, {centred, adds, dtype, layout});
        }
      }
    }
  }
  // Enough rows for a thread to take five packs.
  check_forward(checker, {true, false, DType::kBFloat16, {{36000, 136}}});
  // Enough rows for the persistent kernel's stages to come round again.
  check_backward(checker, {true, true, DType::kBFloat16, {{1500, 4104}}});
}

const Family kFamily("norm", check_norm);

}  // namespace
}  // namespace warpsmith::verify
