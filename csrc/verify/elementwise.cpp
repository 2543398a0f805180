#include "kernels/elementwise/elementwise.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using elementwise::Activation;
using elementwise::Formula;
using elementwise::Function;

struct ValueAndSlope {
  double value;
  double slope;
};

ValueAndSlope activate(Activation activation, double x) {
  const double pi = std::acos(-1.0);
  if (activation == Activation::kGelu) {
    const double gate = 0.5 * std::erfc(-x / std::sqrt(2.0));
    return {x * gate, gate + x * std::exp(-x * x / 2) / std::sqrt(2 * pi)};
  }
  const bool silu = activation == Activation::kSilu;
  const double z = silu ? x : std::sqrt(8 / pi) * (x + 0.044715 * x * x * x);
  const double z_slope = silu ? 1 : std::sqrt(8 / pi) * (1 + 3 * 0.044715 * x * x);
  const double gate = 1 / (1 + std::exp(-z));
  return {x * gate, gate + x * gate * (1 - gate) * z_slope};
}

// A gate or a slope is a number near 1 with an absolute error, which the other factors multiply.
void expect(const Formula& formula, DType dtype, const double* in, std::vector<Output>& outputs) {
  const double gate_error = 4 * kFloatEpsilon;
  const double slope_error = dtype == DType::kFloat32 ? gate_error : 4e-5;
  Expected& first = outputs[0].expected;
  if (formula.function == Function::kAdd) return first.add(in[0] + formula.scale * in[1], 0);
  if (formula.function == Function::kAffine) {
    return first.add(formula.scale * in[0] + formula.shift, 0);
  }
  if (formula.function == Function::kShareAmongMaxima) {
    return first.add(in[0] == in[1] ? in[2] : 0, 0);
  }
  if (formula.function == Function::kActivate || formula.function == Function::kGate) {
    const double up = formula.function == Function::kGate ? in[1] : 1;
    return first.add(activate(formula.activation, in[0]).value * up,
                     gate_error * std::abs(in[0] * up));
  }
  const bool gated = formula.function == Function::kGateBackward;
  const double factor = in[0] * (gated ? in[2] : 1);
  const ValueAndSlope act = activate(formula.activation, in[1]);
  first.add(factor * act.slope, slope_error * std::abs(factor));
  if (gated) outputs[1].expected.add(in[0] * act.value, gate_error * std::abs(in[0] * in[1]));
}

// The last input has the layout under test; the others are contiguous.
void check_case(Checker& checker, const std::string& name, const Formula& formula, DType dtype,
                const Layout& layout) {
  elementwise::Args args{formula};
  std::vector<Tensor> inputs;
  std::vector<std::vector<double>> values;
  for (int left = input_count(formula.function); left > 0; --left) {
    const bool ties = formula.function == Function::kShareAmongMaxima && inputs.size() == 1;
    inputs.push_back(ties ? inputs[0]
                          : Tensor::random(dtype, left == 1 ? layout : Layout{layout.sizes}, 3));
    args.inputs.push_back(inputs.back().view());
    values.push_back(inputs.back().values());
  }
  Case test{name, dtype, layout.describe(), args.inputs[0].count()};
  for (int i = 0; i < output_count(formula.function); ++i) {
    test.outputs.push_back({Tensor::poisoned(dtype, layout.sizes)});
    args.outputs.push_back(test.outputs.back().tensor.view());
  }
  for (int64_t position = 0; position < test.elements; ++position) {
    double in[elementwise::kMaxInputs] = {};
    for (size_t i = 0; i < values.size(); ++i) in[i] = values[i][position];
    expect(formula, dtype, in, test.outputs);
  }
  checker.check(test, args, elementwise::kVariants);
}

void check_elementwise(Checker& checker) {
  std::vector<std::pair<std::string, Formula>> formulas = {
      {"add", {Function::kAdd, {}, 0.75F}},
      {"affine", {Function::kAffine, {}, -2.0F, 0.5F}},
      {"amax backward", {Function::kShareAmongMaxima}}};
  for (const auto& [name, activation] :
       {std::pair<std::string, Activation>{"silu", Activation::kSilu},
        {"gelu", Activation::kGelu},
        {"gelu_tanh", Activation::kGeluTanh}}) {
    formulas.push_back({name, {Function::kActivate, activation}});
    formulas.push_back({name + " backward", {Function::kActivateBackward, activation}});
    formulas.push_back({name + "_mul", {Function::kGate, activation}});
    formulas.push_back({name + "_mul backward", {Function::kGateBackward, activation}});
  }
  const Layout layouts[] = {{{0, 3}},
                            {{1}},
                            {{70001}},
                            {{4099}, {1}, 3},
                            {{33, 64}, {128, 1}, 64},
                            {{33, 46}, {50, 1}, 1},
                            {{33, 64}, {1, 0}},
                            {{33, 47}, {0, 1}},
                            {{33, 47}, {1, 0}},
                            {{33, 47}, {1, 33}},
                            {{50, 3, 2}, {20, 5, 2}}};
  for (const auto& [name, formula] : formulas) {
    for (const DType dtype : kFloatingTypes) {
      for (const Layout& layout : layouts) check_case(checker, name, formula, dtype, layout);
    }
  }
}

const Family kFamily("elementwise", check_elementwise);

}  // namespace
}  // namespace warpsmith::verify
