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
};

namespace {

constexpr int kLanes = 8;
// Independent sums, to hide the latency of each multiply-add.
constexpr int64_t kChains = 4;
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

template <int Bits>
Floats codes_at(const uint8_t* codes) {
  if constexpr (Bits == 4) {
    const Integers shifts{0, 4, 8, 12, 16, 20, 24, 28};
    return __builtin_convertvector(((Integers{} + load<int32_t>(codes)) >> shifts) & 15, Floats);
  } else {
#ifdef __AVX2__  // GCC would widen the bytes one by one
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(codes))));
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    return __builtin_convertvector(load<Bytes>(codes), Floats);
#endif
  }
}

// Calls visit(k, the weights from k on, a chain) for a row's first `count`, a multiple of eight.
template <int Bits, class Visit>
void for_each_vector(const Weight& weight, int64_t row, int64_t count, Visit visit) {
  const uint8_t* codes = weight.codes + row * weight.row_bytes;
  const uint32_t* group = weight.groups + row * weight.row_groups;
  const int64_t size = weight.group_size;
  for (int64_t k = 0; k < count; ++group) {
    const float scale = from_bits(*group << 16);
    const float offset = -from_bits(*group & 0xffff0000U) * scale;  // exact, as is each weight
    const auto step = [&](int chain) {
      visit(k + chain * int64_t{kLanes}, codes_at<Bits>(codes) * scale + offset, chain);
      codes += Bits;
    };
    const int64_t end = std::min(k + size, count);
    for (; k + kChains * kLanes <= end; k += kChains * kLanes) (step(0), step(1), step(2), step(3));
    for (; k < end; k += kLanes) step(0);
  }
}

// One row of the weight times `Count` of the input.
template <int Bits, int Count>
void multiply_row(const Weight& weight, int64_t row, int64_t depth, const float* input,
                  float* output) {
  constexpr int kOwnChains = Count > 2 ? 2 : kChains;
  Floats sums[Count][kChains] = {};
  for_each_vector<Bits>(weight, row, depth, [&](int64_t k, Floats weights, int chain) {
    for (int i = 0; i < Count; ++i)
      sums[i][chain % kOwnChains] += weights * load<Floats>(input + i * depth + k);
  });
  for (int i = 0; i < Count; ++i) {
    const Floats all = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
    output[i * weight.rows + row] =
        ((all[0] + all[4]) + (all[1] + all[5])) + ((all[2] + all[6]) + (all[3] + all[7]));
  }
}

template <int Bits>
void multiply(const Weight& weight, int64_t depth, const float* input, int64_t count, float* output,
              [[maybe_unused]] int threads) {
  constexpr std::array kByCount{multiply_row<Bits, 1>, multiply_row<Bits, 2>, multiply_row<Bits, 3>,
                                multiply_row<Bits, 4>};
  constexpr int64_t kMost = kByCount.size();
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t i = 0; i < count; i += kMost) {
      kByCount[std::min(count - i, kMost) - 1](weight, row, depth, input + i * depth,
                                               output + i * weight.rows);
    }
  }
}

template <int Bits>
void unpack(const Weight& weight, int64_t depth, float* values, [[maybe_unused]] int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < weight.rows; ++row) {
    float* line = values + row * depth;
    for_each_vector<Bits>(weight, row, depth, [=](int64_t k, Floats weights, int /*chain*/) {
      std::memcpy(line + k, &weights, sizeof(weights));
    });
  }
}

}  // namespace

// `depth` is a multiple of eight in both, and the matrices are contiguous.
extern "C" {

// values: [weight.rows, depth]
void warpsmith_unpack(const Weight* weight, int64_t depth, float* values, int threads) {
  (weight->bits == 4 ? unpack<4> : unpack<8>)(*weight, depth, values, threads);
}

// input: [count, depth]; output: [count, weight.rows]
void warpsmith_multiply(const Weight* weight, int64_t depth, const float* input, int64_t count,
                        float* output, int threads) {
  (weight->bits == 4 ? multiply<4> : multiply<8>)(*weight, depth, input, count, output, threads);
}
}

}  // namespace warpsmith
