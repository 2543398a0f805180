// The weight formats: how stored bits become operands of the tensor cores, and what scales them.
// Every kernel that reads quantised weights takes one of these.
//
// A format makes `levels`, which are exact in the input's type T, two to a register. A weight is
// its level times scale(group), which is kShrink times the stored scale_of(group). They come in two
// ways:
//
//   levels_of_eight   A lane has eight codes that are stored together, and takes pair i of them.
//   levels_of_two     A lane picks two of eight bytes with its `selector`. Only for 8 bits.
//
// 4-bit codes are stored in the order in which the tensor cores take them. Of each 32, word q has
// the pairs of lane q of a quad: code 8 j + 2 q + h is nibble j of the word's half h.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/fp8.cuh"
#include "device/ptx/logic.cuh"

namespace warpsmith::projection {

// Two numbers of type T in one register.
template <class T>
using Pair = decltype(detail::round_pair(0, 0, T{}));

template <class T>
WS_DEVICE Pair<T> as_pair(uint32_t bits) {
  Pair<T> pair;
  memcpy(&pair, &bits, sizeof(bits));
  return pair;
}

template <class AnyPair>
WS_DEVICE uint32_t bits_of(AnyPair pair) {
  uint32_t bits;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

template <class T>
struct PlainFormat {
  using Eight = uint4;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr float kShrink = 1;

  static WS_DEVICE int offset(uint32_t /*group*/) { return 0; }
  static WS_DEVICE float scale_of(uint32_t /*group*/) { return 1; }
  static WS_DEVICE uint32_t levels_of_eight(const Eight& codes, int i, int /*offset*/) {
    return i == 0 ? codes.x : i == 1 ? codes.y : i == 2 ? codes.z : codes.w;
  }
};

// Conversion instructions are slow. So a code is masked into the low bits of T, where it is a
// subnormal number, and one multiply-add makes the level `(code - zero) / kShrink` of it. An upper
// nibble stays where it is, and is multiplied by 16 less.
template <class T, int Bits>
struct IntFormat {
  using Eight = std::conditional_t<Bits == 4, uint32_t, uint2>;
  static constexpr int kBits = Bits;
  static constexpr float kShrink = kDTypeOf<T> == DType::kFloat16 ? 512 : 64;

  // For bfloat16 this is offsets(group, group) in one instruction less.
  static WS_DEVICE Pair<T> offset(uint32_t group) {
    if constexpr (kIsHalf) {
      return offsets(group, group);
    } else {
      return __hmul2(__high2bfloat162(as_pair<T>(group & 0x7fffffffU)), both(-1 / kShrink));
    }
  }

  // The word's top bit says that it is float16.
  static WS_DEVICE float scale_of(uint32_t group) {
    const float as_half = __half2float(__ushort_as_half(static_cast<uint16_t>(group)));
    return static_cast<int>(group) < 0 ? as_half : __uint_as_float(group << 16);
  }
  static WS_DEVICE float scale(uint32_t group) { return scale_of(group) * kShrink; }

  // Whether T holds that scale.
  static WS_DEVICE bool is_exact(uint32_t group) {
    if constexpr (kIsHalf) return __low2float(both(scale(group))) == scale(group);
    return static_cast<int>(group) >= 0;
  }

  // Of two groups that are exact.
  static WS_DEVICE Pair<T> scales(uint32_t low, uint32_t high) {
    if constexpr (kIsHalf) return detail::round_pair(scale(low), scale(high), T{});
    return __hmul2(as_pair<T>(__byte_perm(low, high, 0x5410)), both(kShrink));
  }

  // With 4 bits, one mask takes a code from each half of the word.
  static WS_DEVICE uint32_t levels_of_eight(const Eight& codes, int i, Pair<T> offset) {
    if constexpr (Bits == 4) {
      const uint32_t bytes = codes >> i / 2 * 8;
      return i % 2 == 0 ? levels(bytes & 0x000f000fU, kLargest, offset)
                        : levels(bytes & 0x00f000f0U, kSixteenth, offset);
    } else {
      const uint32_t bytes =
          __byte_perm(i < 2 ? codes.x : codes.y, 0, i % 2 == 0 ? 0x4140 : 0x4342);
      return levels(bytes, kLargest, offset);
    }
  }

  static WS_DEVICE uint32_t selector(int pair) { return pair * 0x202 + 0x100; }
  static WS_DEVICE uint32_t levels_of_two(uint32_t bytes, Pair<T> offset) {
    return levels(bytes & 0x00ff00ffU, kLargest, offset);
  }

  // From the low bits of each half of `codes`, where each has an exact group of its own.
  static WS_DEVICE uint32_t weights_of_two(uint32_t codes, uint32_t low, uint32_t high) {
    constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x10001;
    const uint32_t unscaled = levels(codes & kMask, kLargest, offsets(low, high));
    return bits_of(__hmul2(as_pair<T>(unscaled), scales(low, high)));
  }

  // One weight in float32, from the low bits of `code`. They are written into a float whose last
  // place is worth 1.
  static WS_DEVICE float weight(uint32_t code, uint32_t group) {
    constexpr float kWhole = 1 << 23;
    const uint32_t bits = ptx::masked_onto(code, (1 << Bits) - 1, __float_as_uint(kWhole));
    return (__uint_as_float(bits) - (kWhole + zero_of(group))) * scale_of(group);
  }

 private:
  static constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  // The bits of T's largest power of two. Times the least subnormal number, it is 1 / kShrink.
  static constexpr uint32_t kLargest = kIsHalf ? 0x7800 : 0x7f00;
  static constexpr uint32_t kSixteenth = kIsHalf ? 0x6800 : 0x7d00;

  static WS_DEVICE float zero_of(uint32_t group) {
    return fabsf(__uint_as_float(group & 0xffff0000U));
  }

  static WS_DEVICE Pair<T> offsets(uint32_t low, uint32_t high) {
    if constexpr (kIsHalf)
      return detail::round_pair(zero_of(low) * (-1 / kShrink), zero_of(high) * (-1 / kShrink), T{});
    return __hmul2(__habs2(as_pair<T>(__byte_perm(low, high, 0x7632))), both(-1 / kShrink));
  }

  static WS_DEVICE Pair<T> both(float value) { return detail::round_pair(value, value, T{}); }

  static WS_DEVICE uint32_t levels(uint32_t codes, uint32_t factor, Pair<T> offset) {
    const Pair<T> factors = as_pair<T>(factor << 16 | factor);
    if constexpr (kIsHalf || kCodeCapability >= 80) {
      return bits_of(__hfma2(as_pair<T>(codes), factors, offset));
    } else {
      // Turing has no arithmetic for bfloat16. Levels are exact, so they need no rounding.
      const float2 a = detail::widen_pair(codes, T{});
      const float2 b = detail::widen_pair(bits_of(factors), T{});
      const float2 c = detail::widen_pair(bits_of(offset), T{});
      return __byte_perm(__float_as_uint(fmaf(a.x, b.x, c.x)), __float_as_uint(fmaf(a.y, b.y, c.y)),
                         0x7632);
    }
  }
};

// It has no zero, and its scale is float32.
template <class T>
struct Fp8Format {
  using Eight = uint2;
  static constexpr int kBits = 8;
  static constexpr float kShrink = 1;

  static WS_DEVICE int offset(uint32_t /*group*/) { return 0; }
  static WS_DEVICE float scale_of(uint32_t group) { return __uint_as_float(group); }
  static WS_DEVICE float scale(uint32_t group) { return scale_of(group); }

  static WS_DEVICE uint32_t levels_of_eight(const Eight& codes, int i, int /*offset*/) {
    return ptx::widen_e4m3<T>(
        __byte_perm(i < 2 ? codes.x : codes.y, 0, i % 2 == 0 ? 0x1404 : 0x3424));
  }

  static WS_DEVICE uint32_t selector(int pair) { return pair * 0x2020 + 0x1000; }
  static WS_DEVICE uint32_t levels_of_two(uint32_t bytes, int /*offset*/) {
    return ptx::widen_e4m3<T>(bytes);
  }

  static WS_DEVICE float weight(uint32_t code, uint32_t group) {
    return ptx::widen_e4m3(code) * scale(group);
  }
};

}  // namespace warpsmith::projection
