// From eight weights, as they are stored, to operands of the tensor cores. Conversion instructions
// are slow, so a code is written into the low bits of a float whose last place is worth 1.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/logic.cuh"

namespace warpsmith::projection {

WS_DEVICE float zero_of(uint32_t group) {
  return fabsf(__uint_as_float(group & 0xffff0000U));
}

// Of integers. The word's top bit says that it is float16.
WS_DEVICE float scale_of(uint32_t group) {
  return static_cast<int>(group) < 0 ? __half2float(__ushort_as_half(static_cast<uint16_t>(group)))
                                     : __uint_as_float(group << 16);
}

// Each kind has the words that hold eight weights, and `pair`, which gives two of them less their
// zero. That is exact; the scale is applied to the sums. A sum does not care in which order K
// comes, so the input is reordered to suit the pairs, and the weights need no repacking.
template <class T, int Bits, bool IsFp8 = false>
struct Codes {
  using Words = uint4;

  WS_DEVICE explicit Codes(uint32_t /*group*/) {}
  WS_DEVICE uint32_t pair(const Words& words, int i) const {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
  }
  static WS_DEVICE Pack<T> reordered(const Pack<T>& input) { return input; }
};

template <class T>
struct Codes<T, 8> {
  using Words = uint2;
  static constexpr float kWhole = 1 << 23;
  float offset;

  WS_DEVICE explicit Codes(uint32_t group) : offset(kWhole + zero_of(group)) {}
  WS_DEVICE uint32_t pair(const Words& words, int i) const {
    float values[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t bits =
          __byte_perm(i < 2 ? words.x : words.y, __float_as_uint(kWhole), 0x7440 + i % 2 * 2 + j);
      values[j] = __uint_as_float(bits) - offset;
    }
    return narrow<T>(values).words[0];
  }
  static WS_DEVICE Pack<T> reordered(const Pack<T>& input) { return input; }
};

// An e4m3 number's fields are moved to where T has them, and a product corrects the exponent's
// bias.
template <class T>
struct Codes<T, 8, true> {
  using Words = uint2;
  using Pair = decltype(detail::round_pair(0, 0, T{}));
  static constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  static constexpr float kBias = kIsHalf ? 0x1p8F : 0x1p120F;

  WS_DEVICE explicit Codes(uint32_t /*group*/) {}
  WS_DEVICE uint32_t pair(const Words& words, int i) const {
    const uint32_t upper = __byte_perm(i < 2 ? words.x : words.y, 0, i % 2 == 0 ? 0x1404 : 0x3424);
    uint32_t bits = (upper & 0x80008000U) | (upper & 0x7f007f00U) >> (kIsHalf ? 1 : 4);
    Pair values;
    memcpy(&values, &bits, sizeof(bits));
    values = __hmul2(values, detail::round_pair(kBias, kBias, T{}));
    memcpy(&bits, &values, sizeof(bits));
    return bits;
  }
};

// One mask takes codes i and i + 4 from the two halves of a word.
template <class T>
struct Codes<T, 4> {
  using Words = uint32_t;
  using Pair = decltype(detail::round_pair(0, 0, T{}));
  static constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  static constexpr float kWhole = kIsHalf ? 1024 : 128;
  static constexpr uint32_t kWholeBits = kIsHalf ? 0x64006400U : 0x43004300U;
  Pair offset;

  WS_DEVICE explicit Codes(uint32_t group)
      : offset(detail::round_pair(kWhole + zero_of(group), kWhole + zero_of(group), T{})) {}
  WS_DEVICE uint32_t pair(Words word, int i) const {
    uint32_t bits = ptx::masked_onto(word >> 4 * i, 0x000f000fU, kWholeBits);
    Pair values;
    memcpy(&values, &bits, sizeof(bits));
    values = __hsub2(values, offset);
    memcpy(&bits, &values, sizeof(bits));
    return bits;
  }
  static WS_DEVICE Pack<T> reordered(const Pack<T>& input) {
    const auto& [a, b, c, d] = input.words;
    return {{__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632), __byte_perm(b, d, 0x5410),
             __byte_perm(b, d, 0x7632)}};
  }
};

}  // namespace warpsmith::projection
