#include <numeric>

#include "kernels/linear_attention/causal_conv.h"
#include "kernels/linear_attention/delta_rule.h"
#include "kernels/linear_attention/gated_norm.h"
#include "verify/checker.h"
#include "verify/delta_oracle.h"

namespace warpsmith::verify {
namespace {

namespace la = linear_attention;

// A few of the dtype's roundings, of a typical element.
Output near(DType dtype, const Dims& sizes, const Values& values, DType rounded) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  const double typical = std::sqrt(squares / static_cast<double>(values.size()));
  const double share = larger(12 * ulp(rounded, 1), 200 * kFloatEpsilon);
  return {Tensor::poisoned(dtype, sizes), {values, Values(values.size(), share * typical)}};
}

template <class T = void>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.view().data);
}

Tensor gates(int64_t tokens, int64_t heads, float low, float high) {
  std::vector<float> values(tokens * heads);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = low + (high - low) * static_cast<float>(i * 37 % 101) / 100;
  return Tensor::holding(values);
}

void check_rule(Checker& checker, DType dtype, const DeltaShape& shape) {
  const int64_t tokens = shape.bounds.back();
  const auto count = static_cast<int>(shape.bounds.size()) - 1;
  const Dims keys{1, tokens, shape.key_heads, shape.key_width};
  const Dims values{1, tokens, shape.heads, shape.value_width};
  const Dims heads{1, tokens, shape.heads};
  const Dims states{count, shape.heads, shape.key_width, shape.value_width};
  const Tensor given[] = {
      Tensor::random(dtype, {keys}),          Tensor::random(dtype, {keys}),
      Tensor::random(dtype, {values}),        gates(tokens, shape.heads, -0.2F, 0),
      gates(tokens, shape.heads, 0.1F, 0.9F), Tensor::random(DType::kFloat32, {states})};
  const Tensor grads[] = {Tensor::random(dtype, {values}),
                          Tensor::random(DType::kFloat32, {states})};
  const Tensor bounds = Tensor::holding(shape.bounds);
  DeltaValues inputs;
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = given[i].values();
  const DeltaOracle oracle(shape, inputs, grads[0].values(), grads[1].values());

  const auto by_head = [&](const Tensor& gate) {
    return TensorView::contiguous(gate.view().data, DType::kFloat32, heads);
  };
  const la::Inputs in{given[0].view(),
                      given[1].view(),
                      given[2].view(),
                      by_head(given[3]),
                      by_head(given[4]),
                      {count, static_cast<int>(tokens), count > 1 ? data_of<int>(bounds) : nullptr},
                      data_of<float>(given[5]),
                      1,
                      true};
  Case test{"gated_delta_rule",
            dtype,
            Layout{values}.describe(),
            given[2].view().count(),
            {near(dtype, values, oracle.output, dtype),
             near(DType::kFloat32, states, oracle.final_states, dtype)}};
  const auto result = [&](int i) { return data_of(test.outputs[i].tensor); };
  checker.check(test, la::Args{in, result(0), static_cast<float*>(result(1))}, la::kVariants);

  test.function += " grad";
  test.outputs.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorView& like = given[i].view();
    test.outputs.push_back(near(like.dtype, like.sizes, oracle.gradients[i], dtype));
  }
  checker.check(
      test,
      la::GradientArgs{in, grads[0].view(), data_of<float>(grads[1]), result(0), result(1),
                       result(2), result(3), result(4), static_cast<float*>(result(5))},
      la::kVariants);
}

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

double silu_slope(double x) {
  return sigmoid(x) * (1 + x * sigmoid(-x));
}

void check_convolution(Checker& checker, DType dtype, int tokens, int64_t channels, int64_t width) {
  const Dims sizes{1, tokens, channels};
  const Tensor input = Tensor::random(dtype, {sizes});
  const Tensor grad = Tensor::random(dtype, {sizes});
  const Tensor weight = Tensor::random(dtype, {{channels, width}});
  const Values x = input.values();
  const Values of_y = grad.values();
  const Values taps = weight.values();
  Values y(x.size());
  Values of_x(x.size());
  for (int64_t i = 0; i < input.view().count(); ++i) {
    const int64_t reach = smaller(width, i / channels + 1);
    const double* last_tap = &taps[(i % channels + 1) * width - 1];
    double sum = 0;
    for (int64_t back = 0; back < reach; ++back) sum += last_tap[-back] * x[i - back * channels];
    y[i] = sum * sigmoid(sum);
    for (int64_t back = 0; back < reach; ++back)
      of_x[i - back * channels] += last_tap[-back] * of_y[i] * silu_slope(sum);
  }
  la::ConvArgs args{input.view(), weight.view(), {}, {1, tokens}, nullptr, true};
  const Tensor parts = Tensor::poisoned(
      DType::kFloat32, {args.sequences.pieces(la::kConvGradientRun), la::kTaps + 1, channels});
  for (const bool is_gradient : {false, true}) {
    const Case test{is_gradient ? "causal_conv1d grad" : "causal_conv1d",
                    dtype,
                    Layout{sizes}.describe(),
                    input.view().count(),
                    {near(dtype, sizes, is_gradient ? of_x : y, DType::kFloat32)}};
    args.output = data_of(test.outputs[0].tensor);
    if (is_gradient) args.of_output = grad.view();
    args.of_parameters = data_of<float>(parts);
    checker.check(test, args, la::kPackVariants);
  }
}

void check_norm(Checker& checker, DType dtype, int64_t rows, int64_t width) {
  const Dims sizes{rows, width};
  const Tensor given[] = {Tensor::random(dtype, {sizes}), Tensor::random(dtype, {sizes}),
                          Tensor::random(dtype, {sizes}), Tensor::random(dtype, {{width}})};
  const Values x = given[0].values();
  const Values gate = given[1].values();
  const Values grad = given[2].values();
  const Values weight = given[3].values();
  Values y(x.size());
  Values of_x(x.size());
  Values of_gate(x.size());
  for (int64_t first = 0; first < rows * width; first += width) {
    const double squares = std::inner_product(&x[first], &x[first] + width, &x[first], 0.0);
    const double factor = 1 / std::sqrt(squares / static_cast<double>(width));
    double along = 0;
    for (int64_t i = first; i < first + width; ++i) {
      const double scale = factor * weight[i - first];
      y[i] = x[i] * scale * gate[i] * sigmoid(gate[i]);
      of_x[i] = grad[i] * scale * gate[i] * sigmoid(gate[i]);
      of_gate[i] = grad[i] * x[i] * scale * silu_slope(gate[i]);
      along += of_x[i] * x[i] / squares;
    }
    for (int64_t i = first; i < first + width; ++i) of_x[i] -= along * x[i];
  }
  const auto expecting = [&](const Values& values) {
    return near(dtype, sizes, values, DType::kFloat32);
  };
  Case test{"gated_rms_norm", dtype, Layout{sizes}.describe(), rows * width, {expecting(y)}};
  la::NormArgs args{
      given[0].view(), given[1].view(), given[3].view(), 0, true, data_of(test.outputs[0].tensor)};
  checker.check(test, args, la::kPackVariants);

  const Tensor parts =
      Tensor::poisoned(DType::kFloat32, {la::weight_parts(rows, width, checker.facts()), width});
  test.function += " grad";
  test.outputs = {expecting(of_x), expecting(of_gate)};
  args.output = data_of(test.outputs[0].tensor);
  args.of_output = given[2].view();
  args.of_gate = data_of(test.outputs[1].tensor);
  args.of_weight = data_of<float>(parts);
  checker.check(test, args, la::kPackVariants);
}

void check_linear_attention(Checker& checker) {
  const DeltaShape shapes[] = {
      {{0, 270}, 1, 1, 128, 128}, {{0, 70, 70, 71, 135}, 1, 2, 32, 136}, {{0, 21}, 2, 2, 130, 7}};
  for (const DType dtype : kFloatingTypes) {
    for (const DeltaShape& shape : shapes) check_rule(checker, dtype, shape);
    check_convolution(checker, dtype, 131, 520, 4);
    check_convolution(checker, dtype, 2, 7, 3);
    check_norm(checker, dtype, 67, 128);
    check_norm(checker, dtype, 3, 1000);
  }
}

const Family kFamily("linear_attention", check_linear_attention);

}  // namespace
}  // namespace warpsmith::verify
