#include "kernels/softmax/softmax.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using softmax::Function;

// One row within the row-major arrays.
struct Row {
  int64_t start;
  int64_t end;
  int64_t step;
};

void expect_forward(bool log, const std::vector<double>& x, Row row, Expected& expected) {
  double max = x[row.start];
  for (int64_t i = row.start; i < row.end; i += row.step) max = larger(max, x[i]);
  double sum = 0;
  for (int64_t i = row.start; i < row.end; i += row.step) sum += std::exp(x[i] - max);
  for (int64_t i = row.start; i < row.end; i += row.step) {
    const double logarithm = x[i] - max - std::log(sum);
    expected.values[i] = log ? logarithm : std::exp(logarithm);
    expected.atols[i] = kFloatEpsilon * (32 + max - x[i]) * (log ? 1 : expected.values[i]);
  }
}

void expect_backward(bool log, const std::vector<double>& grad, const std::vector<double>& y,
                     Row row, Expected& expected) {
  double total = 0;
  double magnitude = 0;
  for (int64_t i = row.start; i < row.end; i += row.step) {
    total += log ? grad[i] : grad[i] * y[i];
    magnitude += std::abs(log ? grad[i] : grad[i] * y[i]);
  }
  for (int64_t i = row.start; i < row.end; i += row.step) {
    const double weight = log ? std::exp(y[i]) : y[i];
    expected.values[i] = (log ? grad[i] : weight * grad[i]) - weight * total;
    expected.atols[i] = 8 * kFloatEpsilon * std::abs(weight) * (magnitude + std::abs(grad[i]));
  }
}

void check_case(Checker& checker, const std::string& name, Function function, DType narrow,
                DType wide, const Layout& layout, int dim) {
  const bool forward = input_count(function) == 1;
  const bool log = function == Function::kLogSoftmax || function == Function::kLogSoftmaxBackward;
  const Tensor first = Tensor::random(forward ? narrow : wide, layout, 3);
  const Tensor second = Tensor::random(wide, {layout.sizes}, 0.25);
  Output output{Tensor::poisoned(forward ? wide : narrow, layout.sizes)};
  const TensorView& view = output.tensor.view();
  softmax::Args args{function, {first.view()}, view, dim};
  if (!forward) args.inputs.push_back(second.view());

  const std::vector<double> x = first.values();
  const std::vector<double> y = second.values();
  output.expected = {x, x};
  const int64_t inner = view.strides[dim];
  const int64_t slab = view.sizes[dim] * inner;
  for (int64_t index = 0; index < view.count() / view.sizes[dim]; ++index) {
    const int64_t start = index / inner * slab + index % inner;
    if (forward) {
      expect_forward(log, x, {start, start + slab, inner}, output.expected);
    } else {
      expect_backward(log, x, y, {start, start + slab, inner}, output.expected);
    }
  }
  const std::string shape =
      layout.describe() + " along " + std::to_string(dim) + (wide == narrow ? "" : " with float32");
  checker.check({name, narrow, shape, view.count(), {output}}, args, softmax::kVariants);
}

void check_softmax(Checker& checker) {
  const std::pair<const char*, Function> functions[] = {
      {"softmax", Function::kSoftmax},
      {"log_softmax", Function::kLogSoftmax},
      {"softmax backward", Function::kSoftmaxBackward},
      {"log_softmax backward", Function::kLogSoftmaxBackward}};
  const std::pair<Layout, int> shapes[] = {{{{5, 1}}, 1},
                                           {{{700, 3}}, 1},
                                           {{{70, 8}}, 1},
                                           {{{301, 24}, {32, 1}}, 1},
                                           {{{37, 128}}, 1},
                                           {{{37, 197}}, 1},
                                           {{{2200, 72}}, 1},
                                           {{{1, 10000}}, 1},
                                           {{{9, 46}, {50, 1}, 1}, 1},
                                           {{{9, 300}, {0, 0}}, 1},
                                           {{{3, 3001}}, 1},
                                           {{{2, 8192}}, 1},
                                           {{{2, 50257}}, 1},
                                           {{{40, 13, 5}}, 1},
                                           {{{2, 100, 72}}, 1},
                                           {{{300, 47}}, 0},
                                           {{{2, 21, 1333}}, 1},
                                           {{{2, 50, 501}, {26000, 520, 1}, 3}, 1},
                                           {{{600, 483}}, 0},
                                           {{{3, 3, 1001}}, 1},
                                           {{{2, 14, 601}}, 1},
                                           {{{3, 20011, 3}}, 1},
                                           {{{9001, 67}}, 0},
                                           {{{300, 14}}, 1},
                                           {{{1203, 67}}, 0},
                                           {{{3, 9, 5, 7}, {720, 80, 16, 2}}, 1},
                                           {{{9000, 16}}, 0},
                                           {{{20001, 3}}, 0}};
  for (const auto& [name, function] : functions) {
    for (const DType dtype : kFloatingTypes) {
      for (const auto& [layout, dim] : shapes) {
        check_case(checker, name, function, dtype, dtype, layout, dim);
        if (dtype != DType::kFloat32) {
          check_case(checker, name, function, dtype, DType::kFloat32, layout, dim);
        }
      }
    }
  }
}

const Family kFamily("softmax", check_softmax);

}  // namespace
}  // namespace warpsmith::verify
