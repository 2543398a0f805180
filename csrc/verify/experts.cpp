// The products of an expert layer, and the steps around them.
#include <algorithm>
#include <numeric>

#include "kernels/experts/streaming.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using Values = std::vector<double>;

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.view().data);
}

template <class T>
Output exactly(const std::vector<T>& values) {
  return {Tensor::poisoned(sizeof(T) == 8 ? DType::kInt64 : DType::kBits32,
                           {static_cast<int64_t>(values.size())}),
          {Values(values.begin(), values.end()), Values(values.size())}};
}

struct Sum {
  double value = 0;
  double squares = 0;

  void add(double term) {
    value += term;
    squares += term * term;
  }
  double error() const { return 512 * kFloatEpsilon * std::sqrt(squares); }
};

// Uneven choices, in which the first expert has no token, and the slots sorted by them.
struct Routing {
  int tokens;
  int groups;
  int top_k;
  std::vector<int> experts;
  std::vector<int> sizes;
  std::vector<int> slot_of_row;
  std::vector<int> token_of_row;
  std::vector<int> row_of_slot;

  Routing(int tokens, int groups, int top_k)
      : tokens(tokens), groups(groups), top_k(top_k), sizes(groups) {
    for (int slot = 0; slot < tokens * top_k; ++slot) {
      const int token = slot / top_k;
      experts.push_back(1 + (token * token + slot % top_k) % (groups - 1));
      ++sizes[experts.back()];
      slot_of_row.push_back(slot);
    }
    std::sort(slot_of_row.begin(), slot_of_row.end(),
              [&](int a, int b) { return std::pair(experts[a], a) < std::pair(experts[b], b); });
    row_of_slot.resize(slots());
    for (int row = 0; row < slots(); ++row) {
      token_of_row.push_back(slot_of_row[row] / top_k);
      row_of_slot[slot_of_row[row]] = row;
    }
  }

  int slots() const { return tokens * top_k; }
  experts::Choices choices(const Tensor& on_device) const {
    return {on_device.view().data, false, slots(), top_k, groups};
  }
};

// A row of the input times an expert, [n, k], or through its gate, whose halves are n / 2 each.
void add_products(Expected& expected, const double* row, const double* expert, int64_t n, int64_t k,
                  bool gated) {
  std::vector<Sum> sums(n);
  for (int64_t i = 0; i < n * k; ++i) sums[i / k].add(row[i % k] * expert[i]);
  for (int64_t i = 0; i < (gated ? n / 2 : n); ++i) {
    const Sum& gate = sums[i];
    const Sum& up = sums[gated ? i + n / 2 : i];
    gated ? expected.add(gate.value / (1 + std::exp(-gate.value)) * up.value,
                         8 * (gate.error() + up.error()) + 2e-3 * std::abs(gate.value * up.value))
          : expected.add(gate.value, gate.error());
  }
}

void check_products(Checker& checker, DType dtype, const Routing& routing, int64_t n, int64_t k) {
  const Tensor input = Tensor::random(dtype, {{routing.tokens, k}}, 0.25);
  const Tensor weight = Tensor::random(dtype, {{routing.groups, n, k}}, 0.25);
  const Tensor sizes = Tensor::holding(routing.sizes);
  const Tensor tokens = Tensor::holding(routing.token_of_row);
  const Tensor chosen = Tensor::holding(routing.experts);
  const Values x = input.values();
  const Values w = weight.values();
  const auto case_of = [&](const char* name, bool gated, bool is_sorted) {
    Expected expected;
    for (int row = 0; row < routing.slots(); ++row) {
      const int slot = is_sorted ? routing.slot_of_row[row] : row;
      add_products(expected, &x[slot / routing.top_k * k], &w[routing.experts[slot] * n * k], n, k,
                   gated);
    }
    return Case{name,
                dtype,
                Layout{{routing.slots(), routing.groups, n, k}}.describe(),
                routing.slots() * n * k,
                {{Tensor::poisoned(dtype, {routing.slots(), gated ? n / 2 : n}), expected}}};
  };

  const experts::Gate silu{Activation::kSilu, 1, INFINITY};
  const bool has_gate = size_of(dtype) == 2 && checker.facts().has_mma(dtype);
  for (const bool gated : {false, true}) {
    if (gated && !has_gate) break;
    const Case test = case_of(gated ? "gated grouped product" : "grouped product", gated, true);
    experts::ProductArgs args{input.view(), data_of<int>(tokens), data_of<int>(sizes),
                              experts::Stack{weight.view()}, test.outputs[0].tensor.view()};
    if (gated) args.gate = silu;
    checker.check(test, args, experts::kVariants);
  }
  if (dtype == DType::kFloat32 || routing.tokens > 16) return;
  const Case test = case_of("gated experts", true, false);
  checker.check(
      test,
      experts::StreamingArgs{input.view(), routing.choices(chosen), experts::Stack{weight.view()},
                             nullptr, test.outputs[0].tensor.view(), silu},
      experts::kStreamingVariants);
}

void check_gradient(Checker& checker, DType dtype, const Routing& routing, int64_t m, int64_t n) {
  const Tensor left = Tensor::random(dtype, {{routing.tokens, m}}, 0.25);
  const Tensor right = Tensor::random(dtype, {{routing.slots(), n}}, 0.25);
  const Tensor sizes = Tensor::holding(routing.sizes);
  const Tensor tokens = Tensor::holding(routing.token_of_row);
  const Values a = left.values();
  const Values b = right.values();
  std::vector<Sum> sums(routing.groups * m * n);
  for (int row = 0; row < routing.slots(); ++row) {
    Sum* own = &sums[routing.experts[routing.slot_of_row[row]] * m * n];
    for (int64_t i = 0; i < m * n; ++i)
      own[i].add(a[routing.token_of_row[row] * m + i / n] * b[row * n + i % n]);
  }
  Expected expected;
  for (const Sum& sum : sums) expected.add(sum.value, sum.error());
  const Case test{"grouped gradient",
                  dtype,
                  Layout{{routing.slots(), routing.groups, m, n}}.describe(),
                  routing.slots() * m * n,
                  {{Tensor::poisoned(dtype, {routing.groups, m, n}), expected}}};
  checker.check(test,
                experts::GradientArgs{left.view(), data_of<int>(tokens), data_of<int>(sizes),
                                      right.view(), test.outputs[0].tensor.view()},
                experts::kVariants);
}

void check_sort(Checker& checker, const Routing& routing) {
  const Tensor chosen = Tensor::holding(routing.experts);
  const Case test{
      "sort slots",
      DType::kBits32,
      Layout{{routing.slots(), routing.groups}}.describe(),
      routing.slots(),
      {exactly(routing.sizes), exactly(routing.row_of_slot), exactly(routing.token_of_row)}};
  const auto output = [&](int i) { return data_of<int>(test.outputs[i].tensor); };
  checker.check(test, experts::SortArgs{routing.choices(chosen), output(0), output(1), output(2)});
}

void check_combine(Checker& checker, DType dtype, const Routing& routing, int64_t width) {
  const Tensor input = Tensor::random(dtype, {{routing.slots(), width}});
  const Tensor weights = Tensor::random(DType::kFloat32, {{routing.slots()}});
  const Tensor chosen = Tensor::holding(routing.experts);
  const Tensor rows = Tensor::holding(routing.row_of_slot);
  const Values x = input.values();
  const Values factors = weights.values();
  std::vector<Sum> sums(routing.tokens * width);
  for (int slot = 0; slot < routing.slots(); ++slot) {
    for (int64_t i = 0; i < width; ++i)
      sums[slot / routing.top_k * width + i].add(factors[slot] *
                                                 x[routing.row_of_slot[slot] * width + i]);
  }
  Expected expected;
  for (const Sum& sum : sums) expected.add(sum.value, sum.error());
  const Case test{"combine slots",
                  dtype,
                  Layout{{routing.slots(), width}}.describe(),
                  routing.slots() * width,
                  {{Tensor::poisoned(dtype, {routing.tokens, width}), expected}}};
  checker.check(test, experts::CombineArgs{dtype, routing.choices(chosen), static_cast<int>(width),
                                           input.view().data, data_of<int>(rows),
                                           experts::Numbers{weights.view().data}, nullptr,
                                           test.outputs[0].tensor.view().data});
}

void check_route(Checker& checker, DType dtype, int64_t tokens, int64_t count, int64_t top_k) {
  const Tensor logits = Tensor::random(dtype, {{tokens, count}});
  const Values values = logits.values();
  std::vector<int64_t> chosen;
  Expected weights;
  for (const double* row = values.data(); row < values.data() + values.size(); row += count) {
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](auto a, auto b) { return std::pair(-row[a], a) < std::pair(-row[b], b); });
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += std::exp(row[i]);
    for (int64_t i = 0; i < top_k; ++i) {
      chosen.push_back(order[i]);
      weights.add(std::exp(row[order[i]]) / total, 16 * kFloatEpsilon);
    }
  }
  const Case test{
      "route",
      dtype,
      Layout{{tokens, count}}.describe(),
      tokens * count,
      {exactly(chosen), {Tensor::poisoned(DType::kFloat32, {tokens * top_k}), weights}}};
  experts::RouteArgs args{{logits.view().data, dtype}, tokens, count, top_k};
  args.chosen = data_of<int64_t>(test.outputs[0].tensor);
  args.weights = data_of<float>(test.outputs[1].tensor);
  checker.check(test, args, experts::kRouteVariants);
}

void check_experts(Checker& checker) {
  const Routing few(3, 9, 2);
  const Routing many(330, 6, 2);
  for (const DType dtype : kFloatingTypes) {
    for (const Routing& routing : {few, many}) {
      check_products(checker, dtype, routing, 272, 136);
      check_gradient(checker, dtype, routing, 136, 264);
      check_combine(checker, dtype, routing, 264);
    }
    check_route(checker, dtype, 19, 5, 2);
    check_route(checker, dtype, 70, 200, 8);
  }
  for (const Routing& routing : {few, many, Routing(3001, 70, 4)}) check_sort(checker, routing);
}

const Family kFamily("experts", check_experts);

}  // namespace
}  // namespace warpsmith::verify
