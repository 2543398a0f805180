// Quantised weights on a CPU, where PyTorch's ops take five passes to unpack them.
//
// A thread takes one row at a time, eight codes to a vector, and multiplies a few rows of input
// straight from its registers. This file is no part of the library: _native/cpu.py compiles it at
// first use, with the host's compiler alone.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace warpsmith {

// As docs/quantization.md lays it out. Rows hold whole vectors of codes.
struct Weight {
  const uint8_t* codes;
  const uint32_t* groups;
  int64_t rows;
  int64_t row_bytes;
  int64_t row_groups;
  int64_t bits;
  int64_t group_size;
  int64_t is_fp8;
};

namespace {

constexpr int64_t kLanes = 8;
// Independent sums, to hide the latency of each multiply-add.
constexpr int64_t kChains = 4;
constexpr int64_t kUnit = kChains * kLanes;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

float from_bits(uint32_t bits) {
  return load<float>(&bits);
}

enum Kind : uint8_t { kInt4, kInt8, kFp8 };

Kind kind_of(const Weight& weight) {
  return weight.is_fp8 != 0 ? kFp8 : weight.bits == 4 ? kInt4 : kInt8;
}

// An integer group's. It is float16 if the word's top bit is set, and bfloat16 otherwise.
float scale_of(uint32_t group) {
  if (group >> 31 == 0) return from_bits(group << 16);
  const bool is_subnormal = (group & 0x7c00U) == 0;
  const float size = is_subnormal ? static_cast<float>(group & 0x3ffU) * 0x1p-24F
                                  : from_bits((group & 0x7fffU) << 13) * 0x1p112F;
  return (group & 0x8000U) == 0 ? size : -size;
}

Integers bytes_at(const uint8_t* codes) {
#ifdef __AVX2__  // GCC would widen the bytes one by one
  const __m256i wide = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(codes)));
  return load<Integers>(&wide);
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(codes), Integers);
#endif
}

Integers halves_at(const uint8_t* codes) {
#ifdef __AVX2__
  const __m256i wide = _mm256_cvtepu16_epi32(load<__m128i>(codes));
  return load<Integers>(&wide);
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Halves>(codes), Integers);
#endif
}

// Eight of the unit of 32 codes that begins at `k`.
template <Kind Codes>
Floats codes_at(const uint8_t* row, int64_t k, int quarter) {
  if constexpr (Codes == kInt4) {
    return __builtin_convertvector((halves_at(row + k / 2) >> 4 * quarter) & 15, Floats);
  } else if constexpr (Codes == kInt8) {
    return __builtin_convertvector(bytes_at(row + k + kLanes * quarter), Floats);
  } else {
    // No float here is subnormal, which would be slow, and zero if the process flushes those.
    const Integers bytes = bytes_at(row + k + kLanes * quarter);
    const Integers size = bytes & 0x7f;
    const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9F;
    const Integers bits = size < 8 ? load<Integers>(&subnormal) : (size + (120 << 3)) << 20;
    const Integers with_sign = bits | (bytes & 0x80) << 24;
    return load<Floats>(&with_sign);
  }
}

// Calls visit(k, the weights from k on, a chain) for a row's first `count`, a multiple of eight.
template <Kind Codes, class Visit>
void for_each_vector(const Weight& weight, int64_t row, int64_t count, Visit visit) {
  const uint8_t* codes = weight.codes + row * weight.row_bytes;
  const uint32_t* group = weight.groups + row * weight.row_groups;
  const int64_t size = weight.group_size;
  for (int64_t k = 0; k < count; ++group) {
    const float scale = Codes == kFp8 ? from_bits(*group) : scale_of(*group);
    // For integers it is exact, as is each weight.
    const float offset = Codes == kFp8 ? 0 : -from_bits(*group & 0x7fff0000U) * scale;
    const auto step = [&](int64_t unit, int quarter, int chain) {
      visit(unit + quarter * kLanes, codes_at<Codes>(codes, unit, quarter) * scale + offset, chain);
    };
    const auto single_step = [&] { step(k & -kUnit, static_cast<int>(k / kLanes % kChains), 0); };
    const int64_t end = std::min(k + size, count);
    for (; k < end && k % kUnit != 0; k += kLanes) single_step();
    for (; k + kUnit <= end; k += kUnit)
      (step(k, 0, 0), step(k, 1, 1), step(k, 2, 2), step(k, 3, 3));
    for (; k < end; k += kLanes) single_step();
  }
}

// One row of the weight times `Count` of the input.
template <Kind Codes, int Count>
void multiply_row(const Weight& weight, int64_t row, int64_t depth, const float* input,
                  float* output) {
  constexpr int kOwnChains = Count > 2 ? 2 : kChains;
  Floats sums[Count][kChains] = {};
  for_each_vector<Codes>(weight, row, depth, [&](int64_t k, Floats weights, int chain) {
    for (int i = 0; i < Count; ++i)
      sums[i][chain % kOwnChains] += weights * load<Floats>(input + i * depth + k);
  });
  for (int i = 0; i < Count; ++i) {
    const Floats all = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
    output[i * weight.rows + row] =
        ((all[0] + all[4]) + (all[1] + all[5])) + ((all[2] + all[6]) + (all[3] + all[7]));
  }
}

template <Kind Codes>
void multiply(const Weight& weight, int64_t depth, const float* input, int64_t count, float* output,
              [[maybe_unused]] int threads) {
  constexpr std::array kByCount{multiply_row<Codes, 1>, multiply_row<Codes, 2>,
                                multiply_row<Codes, 3>, multiply_row<Codes, 4>};
  constexpr int64_t kMost = kByCount.size();
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t i = 0; i < count; i += kMost) {
      kByCount[std::min(count - i, kMost) - 1](weight, row, depth, input + i * depth,
                                               output + i * weight.rows);
    }
  }
}

template <Kind Codes>
void unpack(const Weight& weight, int64_t depth, float* values, [[maybe_unused]] int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < weight.rows; ++row) {
    float* line = values + row * depth;
    for_each_vector<Codes>(weight, row, depth, [=](int64_t k, Floats weights, int /*chain*/) {
      std::memcpy(line + k, &weights, sizeof(weights));
    });
  }
}

}  // namespace

// `depth` is a multiple of eight in both, and the matrices are contiguous.
extern "C" {

// values: [weight.rows, depth]
void warpsmith_unpack(const Weight* weight, int64_t depth, float* values, int threads) {
  constexpr std::array kByKind{unpack<kInt4>, unpack<kInt8>, unpack<kFp8>};
  kByKind[kind_of(*weight)](*weight, depth, values, threads);
}

// input: [count, depth]; output: [count, weight.rows]
void warpsmith_multiply(const Weight* weight, int64_t depth, const float* input, int64_t count,
                        float* output, int threads) {
  constexpr std::array kByKind{multiply<kInt4>, multiply<kInt8>, multiply<kFp8>};
  kByKind[kind_of(*weight)](*weight, depth, input, count, output, threads);
}
}

}  // namespace warpsmith
