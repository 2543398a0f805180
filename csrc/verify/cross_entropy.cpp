#include <algorithm>
#include <numeric>

#include "kernels/cross_entropy/totals.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using cross_entropy::Function;

constexpr int64_t kIgnored = -100;
constexpr float kDivisor = 3;

// Targets of every kind: the second is ignored, and the third is no class.
struct Labelling {
  std::vector<int64_t> targets;
  std::vector<float> weights;
  Tensor targets_on_gpu;
  Tensor weights_on_gpu;

  static Labelling of(int64_t rows, int64_t classes, bool has_bad_target) {
    std::vector<int64_t> targets(rows);
    std::vector<float> weights(classes);
    for (int64_t row = 0; row < rows; ++row)
      targets[row] = row == 1 ? kIgnored : (classes - 1 + row * 37) % classes;
    if (has_bad_target && rows > 2) targets[2] = classes;
    for (int64_t i = 0; i < classes; ++i) weights[i] = static_cast<float>(1 + i % 5) / 4;
    return {targets, weights, Tensor::holding(targets), Tensor::holding(weights)};
  }

  cross_entropy::Labels labels(float smoothing) const {
    return {static_cast<const int64_t*>(targets_on_gpu.view().data),
            {weights_on_gpu.view().data, true},
            kIgnored,
            smoothing};
  }
  double weight_of(size_t row) const {
    if (targets[row] == kIgnored) return 0;
    return targets[row] < static_cast<int64_t>(weights.size()) ? weights[targets[row]]
                                                               : std::nan("");
  }
  double total_weight() const { return std::accumulate(weights.begin(), weights.end(), 0.0); }
};

void check_rows(Checker& checker, Function function, float smoothing, DType dtype,
                const Layout& layout, cross_entropy::LogitMap map = {}) {
  const size_t rows = layout.sizes[0];
  const size_t classes = layout.sizes[1];
  const Tensor logits = Tensor::random(dtype, layout, 3);
  const Labelling labelling =
      Labelling::of(layout.sizes[0], layout.sizes[1], /*has_bad_target=*/true);
  Output losses{Tensor::poisoned(DType::kFloat32, {layout.sizes[0]})};
  Output gradient{Tensor::poisoned(dtype, layout.sizes)};

  std::vector<double> values = logits.values();
  for (double& x : values)
    x = map.cap == 0 ? map.scale * x : map.cap * std::tanh(map.scale * x / map.cap);
  std::vector<float> log_sums;
  for (size_t row = 0; row < rows; ++row) {
    const double* x = &values[row * classes];
    const double max = *std::max_element(x, x + classes);
    double sum = 0;
    for (size_t i = 0; i < classes; ++i) sum += std::exp(x[i] - max);
    log_sums.insert(log_sums.end(), {static_cast<float>(max), static_cast<float>(std::log(sum))});

    const double of_target = (1 - smoothing) * labelling.weight_of(row);
    const double of_weight =
        labelling.targets[row] == kIgnored ? 0 : smoothing / static_cast<double>(classes);
    const double of_softmax = of_target + of_weight * labelling.total_weight();
    double loss = 0 * of_target;
    for (size_t i = 0; i < classes; ++i) {
      const double surprise = max + std::log(sum) - x[i];
      const double share = of_weight * labelling.weights[i] +
                           (static_cast<int64_t>(i) == labelling.targets[row] ? of_target : 0);
      const double rise = of_softmax * std::exp(-surprise);
      loss += share * surprise;
      const double slope = map.scale * (map.cap == 0 ? 1 : 1 - std::pow(x[i] / map.cap, 2));
      gradient.expected.add(slope * (rise - share) / kDivisor,
                            kFloatEpsilon * (32 + surprise) * (rise + share));
    }
    losses.expected.add(loss, 32 * kFloatEpsilon * (1 + loss));
  }

  const Tensor kept = Tensor::holding(log_sums);
  const Tensor totals =
      Tensor::holding(std::vector<float>{kDivisor, static_cast<float>(labelling.total_weight())});
  const cross_entropy::Args args{{labelling.labels(smoothing),
                                  {losses.tensor.view().data},
                                  static_cast<cross_entropy::LogSum*>(kept.view().data),
                                  {},
                                  static_cast<const cross_entropy::Totals*>(totals.view().data),
                                  map},
                                 function,
                                 {logits.view()},
                                 gradient.tensor.view()};
  constexpr const char* kNames[] = {"cross_entropy", "cross_entropy backward",
                                    "cross_entropy and backward"};
  Case test{kNames[static_cast<int>(function)], dtype, layout.describe(), logits.view().count()};
  if (function != Function::kGradient) test.outputs.push_back(losses);
  if (function != Function::kLoss) test.outputs.push_back(gradient);
  checker.check(test, args, cross_entropy::kLinearVariants);
}

void check_totals(Checker& checker, DType dtype, int64_t rows) {
  const Labelling labelling = Labelling::of(rows, 2001, /*has_bad_target=*/false);
  const Tensor losses = Tensor::random(DType::kFloat32, {{rows}});
  const std::vector<double> values = losses.values();
  double divisor = 0;
  for (size_t row = 0; row < values.size(); ++row) divisor += labelling.weight_of(row);
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / divisor;
  const Output result{Tensor::poisoned(dtype, {1}), {{mean}, {8 * kFloatEpsilon}}};
  const Output totals{Tensor::poisoned(DType::kFloat32, {2}),
                      {{divisor, labelling.total_weight()}, {0, 0}}};
  checker.check(
      {"mean of losses", dtype, std::to_string(rows), rows, {result, totals}},
      cross_entropy::TotalArgs{labelling.labels(0.5F),
                               dtype,
                               rows,
                               2001,
                               true,
                               static_cast<cross_entropy::Totals*>(totals.tensor.view().data),
                               static_cast<const float*>(losses.view().data),
                               {result.tensor.view().data, dtype}});
}

void check_scale(Checker& checker, DType from, DType to, int64_t count) {
  const Tensor input = Tensor::random(from, {{count}});
  const Tensor factor = Tensor::holding(std::vector<float>{kDivisor});
  Output output{Tensor::poisoned(to, {count})};
  for (const double value : input.values()) output.expected.add(value * kDivisor, 0);
  checker.check({"scaled gradient", to, std::to_string(count), count, {output}},
                cross_entropy::ScaleArgs{input.view(), output.tensor.view(), {factor.view().data}});
}

void check_cross_entropy(Checker& checker) {
  const Layout layouts[] = {{{5, 1}},
                            {{700, 3}},
                            {{70, 8}},
                            {{37, 128}},
                            {{37, 197}},
                            {{9, 46}, {50, 1}, 1},
                            {{50, 300}, {1, 50}},
                            {{4, 3001}},
                            {{4, 8192}},
                            {{4, 50257}}};
  for (const DType dtype : kFloatingTypes) {
    for (const Layout& layout : layouts) {
      for (const float smoothing : {0.0F, 0.25F}) {
        check_rows(checker, Function::kLoss, smoothing, dtype, layout);
        check_rows(checker, Function::kGradient, smoothing, dtype, layout);
      }
      check_rows(checker, Function::kBoth, 0, dtype, layout);
      for (const Function function : {Function::kLoss, Function::kGradient, Function::kBoth})
        check_rows(checker, function, 0, dtype, layout, {0.75F, 2});
    }
    for (const int64_t count : {5, 20011}) {
      check_totals(checker, dtype, count);
      check_scale(checker, DType::kFloat32, dtype, count);
      check_scale(checker, dtype, dtype, count);
    }
  }
}

const Family kFamily("cross_entropy", check_cross_entropy);

}  // namespace
}  // namespace warpsmith::verify
