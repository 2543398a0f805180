#include "kernels/attention/attention.h"

#include <cstring>
#include <numeric>

#include "kernels/attention/append.h"
#include "kernels/attention/step.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

constexpr double kSoftcap = 3;
constexpr float kSink = 1.5F;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

enum class Masking : uint8_t { kNone, kBoolean, kAdditive, kPacked, kPaged };

// One sample. Packed, it is two sequences; paged, it has one query and pages of 4.
struct AttentionCase {
  int heads;
  int key_heads;
  int queries;
  int keys;
  int width;
  Masking masking = Masking::kNone;
  bool causal = false;
  bool has_cap_and_sinks = false;
  int window = 0;

  // Under racecheck, a backward pass over many heads or keys takes minutes.
  bool has_backward() const { return heads < 100 && keys < 1000; }
  int first_queries() const { return queries / 3; }
  int first_keys() const { return keys / 2; }

  bool shows(int query, int key) const {
    int place = masking == Masking::kPaged ? keys - 1 : query;
    if (masking == Masking::kPacked) {
      if ((query < first_queries()) != (key < first_keys())) return false;
      place += query < first_queries() ? first_keys() - first_queries() : keys - queries;
    }
    if (masking == Masking::kBoolean && (key / 128 == 1 || (query + 3 * key) % 7 == 0))
      return false;
    return !causal || (key <= place && (window == 0 || key > place - window));
  }
};

void accumulate(Expected& sums, size_t row, int width, const double* from, double factor,
                double error) {
  for (int i = 0; i < width; ++i) {
    sums.values[row * width + i] += factor * from[i];
    sums.atols[row * width + i] += error * std::abs(from[i]);
  }
}

Output zeros_like(const Tensor& tensor) {
  const std::vector<double> zeros(tensor.view().count());
  return {Tensor::poisoned(tensor.view().dtype, tensor.view().sizes), {zeros, zeros}};
}

struct AttentionOracle {
  Tensor query, key, value, grad, bias;
  Output output, of_query, of_key, of_value;
  std::vector<float> statistics;
  double scale;

  AttentionOracle(const AttentionCase& test, DType dtype)
      : query(Tensor::random(dtype, {{1, test.heads, test.queries, test.width}}, 2)),
        key(Tensor::random(dtype, {{1, test.key_heads, test.keys, test.width}}, 2)),
        value(Tensor::random(dtype, {key.view().sizes})),
        grad(Tensor::random(dtype, {query.view().sizes})),
        bias(Tensor::random(dtype, {{test.queries, test.keys}})),
        output(zeros_like(query)),
        of_query(zeros_like(query)),
        of_key(zeros_like(key)),
        of_value(zeros_like(key)),
        scale(1 / std::sqrt(test.width)) {
    const std::vector<double> values[] = {query.values(), key.values(), value.values(),
                                          grad.values(), bias.values()};
    for (int row = 0; row < test.heads * test.queries; ++row) add_row(test, dtype, values, row);
  }

 private:
  void add_row(const AttentionCase& test, DType dtype, const std::vector<double> (&all)[5],
               int row) {
    const auto& [q, k, v, g, biases] = all;
    const size_t width = test.width;
    const int token = row % test.queries;
    const int first = row / test.queries / (test.heads / test.key_heads) * test.keys;
    const auto dot = [&](const double* a, const double* b) {
      return std::inner_product(a, a + width, b, 0.0);
    };
    std::vector<double> weights(test.keys);
    std::vector<double> slopes(test.keys, 1);
    for (int j = 0; j < test.keys; ++j) {
      const double added = test.masking == Masking::kAdditive ? biases[token * test.keys + j] : 0;
      double score = scale * dot(&q[row * width], &k[(first + j) * width]);
      if (test.has_cap_and_sinks) {
        score = kSoftcap * std::tanh(score / kSoftcap);
        slopes[j] -= std::pow(score / kSoftcap, 2);
      }
      weights[j] = std::exp(test.shows(token, j) ? score + added : kHidden);
    }
    const double of_sink = test.has_cap_and_sinks ? std::exp(double{kSink}) : 0;
    const double sum = std::accumulate(weights.begin(), weights.end(), of_sink);
    statistics.insert(statistics.end(),
                      {0.0F, static_cast<float>(sum > 0 ? std::log(sum) : -kHidden)});
    if (sum == 0) return;

    // A weight is rounded to the dtype, and its score was a sum in float32.
    const double relative = ulp(dtype, 1) + 256 * kFloatEpsilon;
    const double least = ulp(dtype, 0);
    for (int j = 0; j < test.keys; ++j) {
      weights[j] /= sum;
      accumulate(output.expected, row, test.width, &v[(first + j) * width], weights[j],
                 relative * weights[j] + least);
    }
    const double delta = dot(&g[row * width], &output.expected.values[row * width]);
    double delta_error = 0;
    for (size_t i = row * width; i < (row + 1) * width; ++i)
      delta_error += std::pow(2 * g[i] * output.expected.atols[i], 2);
    for (int j = 0; j < test.keys; ++j) {
      const double of_weight = dot(&g[row * width], &v[(first + j) * width]) - delta;
      const double of_score = scale * weights[j] * of_weight * slopes[j];
      const double error =
          scale *
          (weights[j] * (relative * (1 + std::abs(of_weight)) + std::sqrt(delta_error)) + least);
      accumulate(of_query.expected, row, test.width, &k[(first + j) * width], of_score, error);
      accumulate(of_key.expected, first + j, test.width, &q[row * width], of_score, error);
      accumulate(of_value.expected, first + j, test.width, &g[row * width], weights[j],
                 relative * weights[j] + least);
    }
  }
};

Tensor boolean_mask(const AttentionCase& test) {
  std::vector<uint8_t> bytes;
  bytes.reserve(static_cast<size_t>(test.queries) * test.keys);
  for (int i = 0; i < test.queries * test.keys; ++i)
    bytes.push_back(test.shows(i / test.keys, i % test.keys) ? 1 : 0);
  std::vector<int> words(ceil_div(static_cast<int64_t>(bytes.size()), 4));
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return Tensor::holding(words);
}

const int* ints_of(const Tensor& tensor) {
  return static_cast<const int*>(tensor.view().data);
}

// Two copies of a paged sequence, which share the first half of their keys.
void check_bundle(Checker& checker, attention::Args args, const Output& single, int keys) {
  Expected expected = single.expected;
  for (size_t i = 0; i < single.expected.values.size(); ++i)
    expected.add(single.expected.values[i], single.expected.atols[i]);
  args.query.sizes[0] = 2;
  args.query.strides[0] = 0;
  const Case test{"bundle",
                  args.query.dtype,
                  std::to_string(keys),
                  keys,
                  {{Tensor::poisoned(args.query.dtype, args.query.sizes), expected}}};
  const Tensor lengths = Tensor::holding(std::vector(2, keys));
  const Tensor bundles = Tensor::holding(std::vector{keys / 2, 0, 2, keys / 2, 0, 0});
  attention::Pages pages = args.pages.value_or(attention::Pages());
  pages.lengths = ints_of(lengths);
  pages.most_queries = 4;
  pages.bundles = static_cast<const attention::Bundle*>(bundles.view().data);
  args.pages = pages;
  args.output = test.outputs[0].tensor.view();
  checker.check(test, args, attention::kVariants, attention::Variant::kDecoding);
}

void check_attention_case(Checker& checker, const AttentionCase& test, DType dtype) {
  const AttentionOracle oracle(test, dtype);
  attention::Args args{oracle.query.view(),
                       oracle.key.view(),
                       oracle.value.view(),
                       oracle.output.tensor.view(),
                       static_cast<float>(oracle.scale),
                       test.causal,
                       test.window};
  const Tensor sinks = Tensor::holding(std::vector(test.heads, kSink));
  if (test.has_cap_and_sinks) {
    args.softcap = kSoftcap;
    args.sinks = TensorView::contiguous(sinks.view().data, DType::kFloat32, {test.heads});
  }
  const Tensor shown = boolean_mask(test);
  const Tensor query_starts = Tensor::holding(std::vector{0, test.first_queries(), test.queries});
  const Tensor key_starts = Tensor::holding(std::vector{0, test.first_keys(), test.keys});
  const Tensor length = Tensor::holding(std::vector{test.keys});
  std::vector<int> pages(ceil_div(test.keys, 4));
  std::iota(pages.begin(), pages.end(), 0);
  const Tensor table = Tensor::holding(pages);
  if (test.masking == Masking::kBoolean || test.masking == Masking::kAdditive) {
    const bool is_boolean = test.masking == Masking::kBoolean;
    args.mask = {(is_boolean ? shown : oracle.bias).view().data,
                 is_boolean ? DType::kBits8 : dtype,
                 {1, test.heads, test.queries, test.keys},
                 {0, 0, test.keys, 1}};
  } else if (test.masking == Masking::kPacked) {
    args.packing = {ints_of(query_starts), ints_of(key_starts), 2, test.keys};
  } else if (test.masking == Masking::kPaged) {
    args.pages = {ints_of(table), 0, static_cast<int64_t>(pages.size()), ints_of(length)};
    for (TensorView* cache : {&args.key, &args.value}) {
      cache->sizes = {args.pages->table_width, test.key_heads, 4, test.width};
      cache->strides[0] = int64_t{4} * test.width;
    }
  }
  const std::string shape = Layout{{test.heads, test.queries, test.keys, test.width}}.describe();
  const int64_t scores = int64_t{test.heads} * test.queries * test.keys;
  // The steps without tensor cores are the same code for every dtype.
  const bool is_vectors = dtype != DType::kFloat32 && test.width % vector_width(dtype) == 0;
  const auto first = is_vectors ? attention::Variant::kMma : attention::Variant::kNaive;
  checker.check({"attention", dtype, shape, scores, {oracle.output}}, args, attention::kVariants,
                first);
  if (args.pages && test.window == 0) check_bundle(checker, args, oracle.output, test.keys);
  if (args.pages || !test.has_backward()) return;
  // Turing's shared memory has no room for these, so the op leaves them to PyTorch.
  if (test.width > 128 && checker.facts().code_capability < 80) return;

  // The output is now the last variant's.
  const Tensor statistics = Tensor::holding(oracle.statistics);
  args.statistics = static_cast<float*>(statistics.view().data);
  attention::GradientArgs gradients{args, oracle.grad.view(), oracle.of_query.tensor.view(),
                                    oracle.of_key.tensor.view(), oracle.of_value.tensor.view()};
  // These two are written for the sanitizers' sake. The Python tests check their values.
  const Tensor of_sinks = Tensor::poisoned(DType::kFloat32, {test.heads, test.queries});
  const Tensor of_mask = Tensor::random(DType::kFloat32, {{test.queries, test.keys}});
  gradients.of_sinks = static_cast<float*>(of_sinks.view().data);
  if (test.masking == Masking::kAdditive && !test.has_cap_and_sinks && !test.causal)
    gradients.of_mask = {of_mask.view().data, DType::kFloat32, args.mask->sizes,
                         args.mask->strides};
  checker.check({"attention backward",
                 dtype,
                 shape,
                 scores,
                 {oracle.of_query, oracle.of_key, oracle.of_value}},
                gradients, attention::kVariants, first);
}

void check_append(Checker& checker, DType dtype, int64_t width) {
  const std::vector<int64_t> slots{5, -1, 0, 6, 2};
  const Tensor places = Tensor::holding(slots);
  attention::AppendArgs args{{}, {}, places.view()};
  Case test{"append_kv", dtype, Layout{{5, 2, width}}.describe(), 10 * width};
  const Tensor tokens[] = {Tensor::random(dtype, {{5, 2, width}}),
                           Tensor::random(dtype, {{5, 2, width}})};
  for (int i = 0; i < 2; ++i) {
    Output cache{Tensor::poisoned(dtype, {2, 3, 2, width})};
    const std::vector<double> values = tokens[i].values();
    for (int64_t j = 0; j < 12 * width; ++j) {
      const int64_t token = std::find(slots.begin(), slots.end(), j / (2 * width)) - slots.begin();
      cache.expected.add(token < 5 ? values[token * 2 * width + j % (2 * width)] : std::nan(""), 0);
    }
    args.tokens[i] = tokens[i].view();
    args.caches[i] = cache.tensor.view();
    test.outputs.push_back(cache);
  }
  checker.check(test, args, attention::kAppendVariants);
}

// One head of keys, for three queries. The angles are right ones, so rotating is exact. With
// several `tokens`, those after the first are drafts.
void check_step(Checker& checker, DType dtype, int64_t size, int length, int tokens = 1) {
  constexpr int64_t kGroup = 3;
  constexpr int64_t kPageSize = 5;
  const int64_t pages = ceil_div(length, kPageSize);
  const Tensor newest[] = {Tensor::random(dtype, {{tokens, kGroup, size}}, 0.25),
                           Tensor::random(dtype, {{tokens, 1, size}}),
                           Tensor::random(dtype, {{tokens, 1, size}})};
  const Tensor caches[] = {Tensor::random(dtype, {{pages, kPageSize, 1, size}}),
                           Tensor::random(dtype, {{pages, kPageSize, 1, size}})};
  const auto counting = [](int64_t count, int first, int64_t period) {
    std::vector<int> numbers(count);
    for (int i = 0; i < count; ++i) numbers[i] = first + static_cast<int>(i % period);
    return Tensor::holding(numbers);
  };
  const Tensor table = counting(tokens * pages, 0, pages);
  const Tensor lengths = counting(tokens, length - tokens + 1, tokens);
  const Tensor earlier = counting(tokens, 0, tokens);
  const Tensor arrivals = Tensor::holding(std::vector(tokens, 0));
  const Tensor cos = Tensor::holding(std::vector(tokens * size, 0.0F));
  const Tensor sin = Tensor::holding(std::vector(tokens * size, 1.0F));

  std::vector<double> heads[3];
  for (int role = 0; role < 3; ++role) {
    std::vector<double> turned = newest[role].values();
    for (auto head = turned.begin(); role < 2 && head != turned.end(); head += size) {
      std::rotate(head, head + size / 2, head + size);
      std::transform(head, head + size / 2, head, std::negate<>());
    }
    if (role > 0) heads[role] = caches[role - 1].values();
    heads[role].resize(role > 0 ? (length - tokens) * size : 0);
    heads[role].insert(heads[role].end(), turned.begin(), turned.end());
  }
  const int64_t results = tokens * kGroup * size;
  Expected expected{std::vector<double>(results), std::vector<double>(results)};
  for (int64_t row = 0; row < results; row += size) {
    const int64_t seen = length - tokens + 1 + row / (kGroup * size);
    std::vector<double> weights(seen);
    for (int key = 0; key < seen; ++key) {
      const double* query = &heads[0][row];
      weights[key] = std::exp(std::inner_product(query, query + size, &heads[1][key * size], 0.0));
    }
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int64_t i = 0; i < seen * size; ++i) {
      const double term = weights[i / size] / sum * heads[2][i];
      expected.values[row + i % size] += term;
      expected.atols[row + i % size] += std::abs(term) * ulp(dtype, 1);
    }
  }

  const Case test{"step",
                  dtype,
                  Layout{{length, size}}.describe(),
                  length * size,
                  {{Tensor::poisoned(dtype, {tokens, kGroup, size}), expected}}};
  attention::StepArgs args{
      {{newest[0].view(), newest[1].view(), newest[2].view()},
       {caches[0].view(), caches[1].view()},
       {{cos.view().data, sin.view().data}, true, static_cast<int>(size)}},
      TensorView::contiguous(table.view().data, DType::kBits32, {tokens, pages}),
      ints_of(lengths)};
  args.arrivals = static_cast<int*>(arrivals.view().data);
  if (tokens > 1) args.earlier = ints_of(earlier);
  args.output = test.outputs[0].tensor.view();
  checker.check(test, args, attention::kStepVariants);
}

void check_attention(Checker& checker) {
  const AttentionCase small[] = {
      {2, 1, 19, 21, 5},
      {1, 1, 35, 40, 72, Masking::kAdditive, true},
      {2, 1, 20, 22, 136, Masking::kPacked},
      {2, 1, 1, 70, 16, Masking::kPaged, true},
      {2, 1, 9, 70, 24, Masking::kAdditive, false, true},
  };
  const AttentionCase tiled[] = {
      {1, 1, 197, 197, 64},
      {2, 1, 140, 150, 88, Masking::kNone, true, false, 60},
      {1, 1, 70, 300, 128, Masking::kBoolean},
      {1, 1, 130, 136, 40, Masking::kAdditive},
      {1, 1, 33, 67, 256, Masking::kAdditive},
      {1, 1, 150, 170, 128, Masking::kPacked, true},
      {1, 1, 20, 1600, 32},
      {4, 2, 5, 300, 64, Masking::kBoolean},
      {4, 2, 1, 403, 128, Masking::kPaged, true, false, 300},
      {4, 2, 1, 403, 128, Masking::kPaged, true},
      {2, 1, 140, 150, 128, Masking::kNone, true, true, 60},
      {1, 1, 20, 1600, 32, Masking::kNone, false, true},
      // More jobs than SMs.
      {140, 10, 17, 9, 72, Masking::kNone, true},
  };
  for (const AttentionCase& test : tiled) check_attention_case(checker, test, DType::kBFloat16);
  for (const DType dtype : kFloatingTypes) {
    for (const AttentionCase& test : small) check_attention_case(checker, test, dtype);
    for (const int64_t width : {5, 16}) check_append(checker, dtype, width);
  }
  check_step(checker, DType::kFloat16, 48, 70);
  check_step(checker, DType::kBFloat16, 64, 900);
  if (attention::step_shape(96).shared_bytes() > checker.facts().shared_bytes_per_block) return;
  // Two rounds for each block.
  check_step(checker, DType::kFloat16, 96, 384 * checker.facts().sm_count - 100);
  check_step(checker, DType::kBFloat16, 256, 500);
  check_step(checker, DType::kBFloat16, 128, 195, 6);
}

const Family kFamily("attention", check_attention);

}  // namespace
}  // namespace warpsmith::verify
