// Products with quantised weights, and the rest of a decoding step but its attention.
#include "kernels/projection/projection.h"
#include <cstring>

#include <algorithm>

#include "kernels/quantized/quantized.h"
#include "kernels/sampling/sampling.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

// A gated product also has a norm. The last kind first adds a normalised input to a skip.
enum class Kind : uint8_t { kPlain, kGated, kGatedAfterSkip };

struct StoredWeight {
  Tensor values;
  Tensor groups;
  std::vector<double> numbers;

  projection::Weight view() const {
    TensorView words = groups.view();
    const int64_t rows = values.view().sizes[0];
    return {values.view(),
            TensorView::contiguous(words.data, DType::kBits32, {rows, words.count() / rows})};
  }
};

StoredWeight random_weight(DType dtype, projection::Format format, int64_t rows, int64_t depth) {
  // Scales of 1/64, 1/32 and 1/16, and zeros of 2, 4 and 8.
  const int64_t groups = ceil_div(depth, format.group_size);
  std::vector<uint32_t> words(rows * groups);
  for (uint32_t i = 0; i < words.size(); ++i)
    words[i] = (121 + i % 3) << 7 | (128 + i / 2 % 3) << 23;
  const int64_t bytes = round_up(depth, projection::kUnitDepth) * format.bits / 8;
  StoredWeight weight{format.bits == 16 ? Tensor::random(dtype, {{rows, depth}}, 0.1)
                                        : Tensor::random(DType::kBits8, {{rows, bytes}}),
                      Tensor::holding(words)};
  const std::vector<double> stored = weight.values.values();
  if (format.bits == 16) weight.numbers = stored;
  for (int64_t i = 0; format.bits < 16 && i < rows * depth; ++i) {
    const int64_t k = i % depth;
    const int64_t group = i / depth * groups + k / format.group_size;
    const int64_t place = format.bits == 8 ? k : k / 32 * 16 + k % 8 * 2 + k / 16 % 2;
    const auto byte = static_cast<int>(stored[i / depth * bytes + place]) & 255;
    const int code = format.bits == 8 ? byte : byte >> k / 8 % 2 * 4 & 15;
    weight.numbers.push_back((code - (2 << group / 2 % 3)) * (1 << group % 3) / 64.0);
  }
  return weight;
}

// A normalised input is rounded once more.
Expected products(const std::vector<double>& input, const std::vector<double>& weight, size_t depth,
                  double input_error) {
  Expected sums;
  for (size_t row = 0; row < input.size(); row += depth) {
    for (size_t column = 0; column < weight.size(); column += depth) {
      double sum = 0;
      double squares = 0;
      for (size_t k = 0; k < depth; ++k) {
        sum += input[row + k] * weight[column + k];
        squares += std::pow(input[row + k] * weight[column + k], 2);
      }
      sums.add(sum, std::sqrt(squares) * (3 * input_error + 512 * kFloatEpsilon));
    }
  }
  return sums;
}

std::vector<double> normalised(std::vector<double> input, const std::vector<double>& gains) {
  for (size_t row = 0; row < input.size(); row += gains.size()) {
    double squares = 0;
    for (size_t k = 0; k < gains.size(); ++k) squares += input[row + k] * input[row + k];
    for (size_t k = 0; k < gains.size(); ++k)
      input[row + k] *= gains[k] / std::sqrt(squares / static_cast<double>(gains.size()));
  }
  return input;
}

void check_product(Checker& checker, DType dtype, projection::Format format, Kind kind,
                   int64_t rows, int64_t columns, int64_t depth) {
  const Tensor input = Tensor::random(dtype, {{rows, depth}}, 0.25);
  const Tensor gains = Tensor::random(dtype, {{depth}}, 0.25);
  const Tensor residual = Tensor::random(dtype, {{rows, columns}});

  const Tensor skip = Tensor::random(dtype, {{rows, depth}}, 0.25);
  const Tensor sum = Tensor::poisoned(dtype, {rows, depth});

  const bool is_plain = kind == Kind::kPlain;
  projection::Args args{input.view(), {}, format};
  args.epilogue = {!is_plain, Activation::kSilu, !is_plain, residual.view().data};
  args.weights_are_settled = !is_plain;
  std::vector<double> x = input.values();
  if (kind == Kind::kGatedAfterSkip) {
    args.prologue = {{}, {gains.view().data}, skip.view().data, sum.view().data};
    x = normalised(x, gains.values());
    std::transform(x.begin(), x.end(), skip.values().begin(), x.begin(), std::plus<>());
  }
  if (!is_plain) {
    args.prologue.norm = {gains.view().data};
    x = normalised(x, gains.values());
  }
  std::vector<StoredWeight> weights;
  std::vector<Expected> sums;
  for (int i = 0; i < (is_plain ? 1 : 2); ++i) {
    args.weights.push_back(
        weights.emplace_back(random_weight(dtype, format, columns, depth)).view());
    sums.push_back(products(x, weights.back().numbers, depth, is_plain ? 0 : ulp(dtype, 1)));
  }

  Expected expected{residual.values(), sums[0].atols};
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double first = sums[0].values[i];
    const double second = sums.back().values[i];
    expected.values[i] += is_plain ? first : first / (1 + std::exp(-first)) * second;
    if (!is_plain)
      expected.atols[i] =
          2 * sums[0].atols[i] * std::abs(second) + sums[1].atols[i] * (1 + std::abs(first));
  }
  const Case test{
      (is_plain ? "project " : "gated project ") + std::to_string(format.bits) + " bits",
      dtype,
      Layout{{rows, columns, depth}}.describe(),
      columns * depth,
      {{Tensor::poisoned(dtype, {rows, columns}), expected}}};
  args.output = test.outputs[0].tensor.view();
  checker.check(test, args, projection::kVariants);
}

// The tiled kernels round each weight, which these weights are too short to feel.
void check_tiles(Checker& checker, projection::Format format, bool transposed, int64_t rows,
                 int64_t outputs, int64_t depth) {
  constexpr DType kDType = DType::kFloat16;
  const StoredWeight weight = random_weight(kDType, format, outputs, depth);
  const int64_t length = transposed ? outputs : depth;
  const int64_t columns = transposed ? depth : outputs;
  std::vector<double> numbers = weight.numbers;
  for (int64_t i = 0; transposed && i < outputs * depth; ++i)
    numbers[i % depth * outputs + i / depth] = weight.numbers[i];
  const Tensor input = Tensor::random(kDType, {{rows, length}}, 0.25);
  const Case test{
      (transposed ? "gradient through " : "tiles of ") + std::to_string(format.bits) + " bits",
      kDType,
      Layout{{rows, outputs, depth}}.describe(),
      outputs * depth,
      {{Tensor::poisoned(kDType, {rows, columns}), products(input.values(), numbers, length, 0)}}};
  checker.check(
      test,
      quantized::Args{
          input.view(), {weight.view()}, format, test.outputs[0].tensor.view(), {}, transposed},
      quantized::kVariants);
}

void check_unpacking(Checker& checker, DType dtype, projection::Format format) {
  const StoredWeight weight = random_weight(dtype, format, 37, 264);
  const Case test{"unpack " + std::to_string(format.bits) + " bits",
                  dtype,
                  "37x264",
                  1,
                  {{Tensor::poisoned(dtype, {37, 264}),
                    {weight.numbers, std::vector<double>(weight.numbers.size())}}}};
  checker.check(test, projection::UnpackArgs{weight.view(), format, test.outputs[0].tensor.view()});
}

// Each rule leaves the likeliest token alone, by another way.
void check_sampling(Checker& checker, int64_t vocabulary) {
  const Tensor logits = Tensor::random(DType::kFloat32, {{3, vocabulary}});
  const Tensor log_probs = Tensor::poisoned(DType::kFloat32, {3});
  const std::vector<double> scores = logits.values();
  Expected expected;
  for (auto row = scores.begin(); row != scores.end(); row += vocabulary)
    expected.add(static_cast<double>(std::max_element(row, row + vocabulary) - row), 0);
  const Case test{"sample",
                  DType::kFloat32,
                  std::to_string(vocabulary),
                  vocabulary,
                  {{Tensor::poisoned(DType::kInt64, {3}), expected}}};
  for (const auto& [temperature, top_k, top_p] :
       {std::tuple{0.0F, 0, 1.0F}, {1.0F, 1, 1.0F}, {1.0F, 50, 0.0F}, {1.0F, 0, 0.0F}}) {
    const sampling::Draw draw{7, 0, -1, 1, 0, {}, temperature, top_k, top_p};
    std::vector<int> words(size_t{3} * sampling::kDrawWords);
    for (size_t i = 0; i < words.size(); i += sampling::kDrawWords)
      std::memcpy(&words[i], &draw, sizeof(draw));
    const Tensor draws = Tensor::holding(words);
    checker.check(
        test, sampling::Args{logits.view(), static_cast<const sampling::Draw*>(draws.view().data),
                             nullptr, 0, static_cast<int64_t*>(test.outputs[0].tensor.view().data),
                             static_cast<float*>(log_probs.view().data)});
  }
}

void check_projection(Checker& checker) {
  const projection::Format formats[] = {{16, 128}, {8, 32}, {8, 128}, {4, 32}, {4, 64}, {4, 256}};
  for (const projection::Format format : formats) {
    for (const int64_t rows : {11, 30, 50, 100, 300}) {
      if (format.bits < 16)
        check_tiles(checker, format, rows == 100 && format.group_size != 64, rows, 136, 1160);
    }
    for (const DType dtype : kFloatingTypes) {
      if (format.bits < 16) check_unpacking(checker, dtype, format);
      if (dtype == DType::kFloat32) continue;
      check_product(checker, dtype, format, Kind::kPlain, 11, 75, 584);
      check_product(checker, dtype, format, Kind::kGated, 2, 21, 4104);
      check_product(checker, dtype, format, Kind::kGatedAfterSkip, 5, 1203, 264);
    }
  }
  check_product(checker, DType::kBFloat16, {4, 128}, Kind::kPlain, 8, 12001, 96);
  // The shorter ring, on Hopper.
  check_product(checker, DType::kBFloat16, {16, 128}, Kind::kGated, 5, 21, 4096);
  // Too long for any GPU's shared memory.
  check_product(checker, DType::kFloat16, {4, 128}, Kind::kPlain, 3, 19, 120008);
  for (const int64_t vocabulary : {5, 1001, 9000, 40003}) check_sampling(checker, vocabulary);
}

const Family kFamily("projection", check_projection);

}  // namespace
}  // namespace warpsmith::verify
