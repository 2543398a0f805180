#include "kernels/convolution/convolution.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using convolution::Pair;
using convolution::Pass;

struct Shape {
  Dims input;
  Dims weight;
  bool channels_last;
  Pair stride;
  Pair padding;
  Pair dilation{1, 1};
  int64_t offset = 0;
};

Layout images(const Shape& shape, const Dims& sizes) {
  if (!shape.channels_last) return {sizes, {}, shape.offset};
  return {sizes, {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]}, shape.offset};
}

// Calls visit(input, weight, output) with the row-major positions of each product's three elements.
template <class Visit>
void for_each_product(const Shape& shape, const Dims& output, Visit visit) {
  const Dims& input = shape.input;
  const Dims& weight = shape.weight;
  const int64_t group_outputs = weight[0] / (input[1] / weight[1]);
  const int64_t filter = weight[1] * weight[2] * weight[3];
  for (int64_t result = 0; result < output[0] * output[1] * output[2] * output[3]; ++result) {
    const int64_t plane = result / output[3] / output[2];
    const int64_t channel = plane % output[1];
    const int64_t first = plane / output[1] * input[1] + channel / group_outputs * weight[1];
    for (int64_t tap = 0; tap < filter; ++tap) {
      const int64_t y = result / output[3] % output[2] * shape.stride.y - shape.padding.y +
                        tap / weight[3] % weight[2] * shape.dilation.y;
      const int64_t x = result % output[3] * shape.stride.x - shape.padding.x +
                        tap % weight[3] * shape.dilation.x;
      if (y < 0 || y >= input[2] || x < 0 || x >= input[3]) continue;
      visit(((first + tap / weight[3] / weight[2]) * input[2] + y) * input[3] + x,
            channel * filter + tap, result);
    }
  }
}

void check_pass(Checker& checker, DType dtype, const Shape& shape, Pass pass) {
  const Dims sizes{shape.input[0], shape.weight[0],
                   convolution::output_size(shape.input[2], shape.weight[2], shape.stride.y,
                                            shape.padding.y, shape.dilation.y),
                   convolution::output_size(shape.input[3], shape.weight[3], shape.stride.x,
                                            shape.padding.x, shape.dilation.x)};
  const std::array tensors{Tensor::random(dtype, images(shape, shape.input)),
                           Tensor::random(dtype, {shape.weight}),
                           Tensor::random(dtype, images(shape, sizes))};
  const std::array values{tensors[0].values(), tensors[1].values(), tensors[2].values()};
  const Tensor bias = Tensor::random(dtype, {{sizes[1]}});
  const size_t written = pass == Pass::kInputGradient ? 0 : pass == Pass::kWeightGradient ? 1 : 2;

  Expected expected{std::vector<double>(values[written].size()),
                    std::vector<double>(values[written].size())};
  const auto add = [&](size_t at, double term) {
    expected.values[at] += term;
    expected.atols[at] += 8 * kFloatEpsilon * std::abs(term);
  };
  for_each_product(shape, sizes, [&](int64_t input, int64_t weight, int64_t output) {
    const std::array at{input, weight, output};
    const size_t first = (written + 1) % 3;
    const size_t second = (written + 2) % 3;
    add(at[written], values[first][at[first]] * values[second][at[second]]);
  });
  const std::vector<double> biases = bias.values();
  for (size_t i = 0; pass == Pass::kOutput && i < expected.values.size(); ++i)
    add(i, biases[i / (sizes[2] * sizes[3]) % sizes[1]]);

  const convolution::Args args{tensors[0].view(),
                               tensors[1].view(),
                               tensors[2].view(),
                               bias.view().data,
                               shape.stride,
                               shape.padding,
                               shape.dilation,
                               shape.input[1] / shape.weight[1],
                               pass};
  constexpr std::array kNames{"conv2d's input gradient", "conv2d's weight gradient", "conv2d"};
  checker.check({kNames[written],
                 dtype,
                 images(shape, shape.input).describe() + " by " + Layout{shape.weight}.describe(),
                 tensors[0].view().count() * shape.weight[2],
                 {{tensors[written], expected}}},
                args, convolution::kVariants);
}

void check_convolution(Checker& checker) {
  std::vector<Shape> shapes{{{2, 3, 11, 35}, {4, 3, 3, 3}, false, {1, 1}, {1, 1}},
                            {{1, 4, 13, 9}, {6, 2, 2, 4}, true, {2, 3}, {0, 4}, {3, 1}},
                            {{1, 35, 5, 4}, {35, 1, 3, 3}, true, {1, 1}, {4, 0}, {1, 1}, 1}};
  for (const int64_t taps : {3, 5, 7}) {
    for (const int64_t stride : {1, 2}) {
      shapes.push_back(
          {{1, 40, 9, 19}, {40, 1, taps, taps}, true, {stride, stride}, {taps / 2, taps / 2}});
      shapes.push_back({{2, 3, 24, 8}, {3, 1, taps, taps}, false, {stride, stride}, {0, 1}});
    }
  }
  for (const Shape& shape : shapes) {
    for (const DType dtype : kFloatingTypes) {
      for (const Pass pass : {Pass::kOutput, Pass::kInputGradient, Pass::kWeightGradient})
        check_pass(checker, dtype, shape, pass);
    }
  }
}

const Family kFamily("convolution", check_convolution);

}  // namespace
}  // namespace warpsmith::verify
