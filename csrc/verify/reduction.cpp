#include "kernels/reduction/reduction.h"

#include <numeric>

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using reduction::Function;

struct Shape {
  Layout layout;
  Dims output_sizes;
};

// The elements of each output, in row-major order.
std::vector<std::vector<double>> rows_of(const Tensor& input, const TensorView& output) {
  std::vector<std::vector<double>> rows(output.count());
  const Dims& sizes = input.view().sizes;
  int64_t position = 0;
  for (const double value : input.values()) {
    int64_t rest = position++;
    int64_t row = 0;
    for (int dim = sizes.size() - 1; dim >= 0; --dim) {
      row += rest % sizes[dim] % output.sizes[dim] * output.strides[dim];
      rest /= sizes[dim];
    }
    rows[row].push_back(value);
  }
  return rows;
}

void expect(Function function, const std::vector<double>& row, Expected& expected) {
  if (function == Function::kSum || function == Function::kMean) {
    const double divisor = function == Function::kMean ? static_cast<double>(row.size()) : 1;
    const double magnitude = std::accumulate(
        row.begin(), row.end(), 0.0, [](double sum, double x) { return sum + std::abs(x); });
    return expected.add(std::accumulate(row.begin(), row.end(), 0.0) / divisor,
                        4 * kFloatEpsilon * magnitude / divisor);
  }
  const auto first_max = std::max_element(row.begin(), row.end());
  const auto position = static_cast<double>(first_max - row.begin());
  expected.add(function == Function::kArgMax ? position : *first_max, 0);
}

double ties_in(const std::vector<double>& row) {
  const double max = *std::max_element(row.begin(), row.end());
  return static_cast<double>(std::count(row.begin(), row.end(), max));
}

void check_reduction(Checker& checker) {
  const std::pair<const char*, Function> functions[] = {{"sum", Function::kSum},
                                                        {"mean", Function::kMean},
                                                        {"amax", Function::kMax},
                                                        {"argmax", Function::kArgMax},
                                                        {"amax with ties", Function::kMaxAndTies}};
  const Shape shapes[] = {{{{300007}, {1}, 1}, {1}},
                          {{{5, 1}}, {5, 1}},
                          {{{700, 3}}, {700, 1}},
                          {{{1100, 8}}, {1100, 1}},
                          {{{300, 24}, {32, 1}}, {300, 1}},
                          {{{90, 61, 7, 7}}, {1, 61, 1, 1}},
                          {{{3, 90, 1001}}, {1, 90, 1}},
                          {{{50, 3, 520}}, {1, 3, 1}},
                          {{{3, 300, 301}, {93000, 310, 1}, 3}, {3, 1, 301}},
                          {{{70, 197}}, {70, 1}},
                          {{{37, 128}}, {37, 1}},
                          {{{9, 4099}}, {9, 1}},
                          {{{3, 40}, {0, 2}}, {3, 1}},
                          {{{3000, 48}}, {1, 48}},
                          {{{2, 1024}}, {1, 1024}},
                          {{{2, 5, 4099}}, {2, 1, 4099}},
                          {{{2100, 47}}, {1, 47}},
                          {{{9001, 3}}, {1, 3}},
                          {{{40, 13, 5}}, {40, 1, 5}},
                          {{{6, 5, 7, 7}}, {1, 5, 1, 1}},
                          {{{6, 5, 7, 16}}, {1, 5, 1, 16}},
                          {{{6, 5, 8}, {1, 48, 6}}, {6, 1, 8}},
                          {{{33, 47}, {1, 33}}, {1, 1}}};
  for (const auto& [name, function] : functions) {
    for (const DType dtype : kFloatingTypes) {
      for (const auto& [layout, output_sizes] : shapes) {
        const Tensor input = Tensor::random(dtype, layout);
        Output output{
            Tensor::poisoned(function == Function::kArgMax ? DType::kInt64 : dtype, output_sizes)};
        Output ties{Tensor::poisoned(DType::kFloat32, output_sizes)};
        for (const auto& row : rows_of(input, output.tensor.view())) {
          expect(function, row, output.expected);
          ties.expected.add(ties_in(row), 0);
        }
        std::vector<Output> outputs{output};
        if (function == Function::kMaxAndTies) outputs.push_back(ties);
        const std::string shape = layout.describe() + " to " + Layout{output_sizes}.describe();
        checker.check({name, dtype, shape, input.view().count(), outputs},
                      reduction::Args{function, input.view(), output.tensor.view(),
                                      static_cast<float*>(ties.tensor.view().data)},
                      reduction::kVariants);
      }
    }
  }
}

const Family kFamily("reduction", check_reduction);

}  // namespace
}  // namespace warpsmith::verify
