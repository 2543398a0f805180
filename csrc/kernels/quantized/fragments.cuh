// From a CodeTile in shared memory to a warp's first operand: 16 of the tile's outputs, by 64 of K.
// mma and wgmma take it in the same registers, so both main loops use this.
//
// The codes lie in their natural order, and so does the input. A lane therefore reads whole vectors
// of codes, which its quad shares, and picks its own bytes from them.
#pragma once

#include "core/swizzle.h"
#include "device/ptx/matrix_move.cuh"
#include "kernels/projection/formats.cuh"
#include "kernels/quantized/problem.h"

namespace warpsmith::quantized {

using projection::bits_of;
using projection::Fp8Format;
using projection::IntFormat;
using projection::Pair;

// Calls body(Format()). One kernel has a main loop for each format, since they then share the
// epilogue, which is most of the code to compile.
template <class T, bool WithFp8 = true, class Body>
WS_DEVICE void with_format(const Weights& weights, Body body) {
  if (weights.bits == 4) return body(IntFormat<T, 4>());
  if constexpr (WithFp8) {
    if (weights.is_fp8) return body(Fp8Format<T>());
  }
  body(IntFormat<T, 8>());
}

// A weight is rounded once. That takes one product in T where T holds the scale, and float32
// otherwise. A warp's lanes bring all of its groups in a tile, and it calls body(true_type()) if
// the first way serves them all, or else body(false_type()).
template <class T, class Format, class Body>
WS_DEVICE void branch_on_exactness(uint32_t first, uint32_t second, bool is_allowed, Body body) {
  if constexpr (!std::is_same_v<Format, Fp8Format<T>>) {
    if (__all_sync(0xffffffffU, Format::is_exact(first) && Format::is_exact(second) && is_allowed))
      return body(std::true_type());
  }
  body(std::false_type());
}

// For four products, each as ptx::mma takes it.
using Fragments = uint32_t[4][4];

// The eight lines that a warp reads together must differ in their swizzle, or they share banks. So
// half of the lanes take their two neighbouring outputs in the other order.
template <bool Transposed>
WS_DEVICE bool is_reversed(const Weights& weights) {
  return !Transposed && !weights.gated && threadIdx.x % kWarpSize >= kWarpSize / 2;
}

// A lane has two of the tile's outputs: neighbours or, if gated, a gate and its factor. `block` is
// which 16 of them the warp has.
template <bool Transposed>
WS_DEVICE int output_of(const Weights& weights, int block, int second) {
  const int quad = threadIdx.x % kWarpSize / 4;
  if (Transposed && weights.bits == 4) return block / 2 * 32 + 4 * quad + block % 2 * 2 + second;
  if (!Transposed && weights.gated) return 8 * block + quad + second * kHalfLines;
  return 16 * block + 2 * quad + (second ^ int{is_reversed<Transposed>(weights)});
}

// This lane's two of the codes from 8 j on.
template <class Format, class Offset>
WS_DEVICE uint32_t own_levels(const uint4* vectors, int j, uint32_t selector, Offset offset) {
  const auto word = [&](int index) {
    const uint4& vector = vectors[index / 4];
    return index % 4 == 0   ? vector.x
           : index % 4 == 1 ? vector.y
           : index % 4 == 2 ? vector.z
                            : vector.w;
  };
  const uint32_t bytes = Format::kBits == 4
                             ? ptx::permute_bytes(word(j), 0, selector)
                             : ptx::permute_bytes(word(2 * j), word(2 * j + 1), selector);
  return Format::levels_of_two(bytes, offset);
}

template <class T, class Format, int Depth, bool Transposed>
class Unpacker {
 public:
  struct Loaded {
    uint4 vectors[2][Format::kBits / 2];
    uint32_t groups[2];
  };

  WS_DEVICE Unpacker(const Weights& weights, int block)
      : group_shift_(weights.group_shift), selector_(Format::selector(threadIdx.x % 4)) {
    constexpr CodeTile kTile = code_tile(Format::kBits, Depth, false);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = output_of<false>(weights, block, i);
      lines_[i] = swizzle_bytes(line * kTile.line_bytes, kTile.line_bytes);
      words_[i] = line * weights.word_pitch;
    }
  }

  // The tile begins `tile` bytes into `shared`, and `k` is within it. Its groups begin at `words`.
  WS_DEVICE Loaded load(const char* shared, int tile, const char* words, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < Format::kBits / 2; ++j) {
        const int offset = (tile + lines_[i]) ^ (k * Format::kBits / 8 + j * kVectorBytes);
        loaded.vectors[i][j] = *reinterpret_cast<const uint4*>(shared + offset);
      }
      loaded.groups[i] = group(words, i, k);
    }
    return loaded;
  }

  // Groups of 32 count as not exact.
  template <class Body>
  WS_DEVICE void with_exactness(const char* words, Body body) const {
    const int k = threadIdx.x % (Depth / kChunkDepth) * kChunkDepth;
    branch_on_exactness<T, Format>(group(words, 0, k), group(words, 1, k), group_shift_ > 5, body);
  }

  WS_DEVICE void unpack(std::true_type /*is_exact*/, const Loaded& loaded, const char* /*words*/,
                        int /*k*/, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Pair<T> scale = Format::scales(loaded.groups[i], loaded.groups[i]);
      const auto offset = Format::offset(loaded.groups[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        fragments[j / 2][j % 2 * 2 + i] =
            bits_of(__hmul2(projection::as_pair<T>(levels(loaded, i, j, offset)), scale));
    }
  }

  WS_DEVICE void unpack(std::false_type /*is_exact*/, const Loaded& loaded, const char* words,
                        int k, Fragments& fragments) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = part % 2;
      const uint32_t word = part < 2 ? loaded.groups[i] : group(words, i, k + 32);
      const auto offset = Format::offset(word);
      const float scale = Format::scale(word);
#pragma unroll
      for (int j = part / 2 * 4; j < part / 2 * 4 + 4; ++j) {
        const float2 wide = detail::widen_pair(levels(loaded, i, j, offset), T{});
        fragments[j / 2][j % 2 * 2 + i] =
            bits_of(detail::round_pair(wide.x * scale, wide.y * scale, T{}));
      }
    }
  }

 private:
  WS_DEVICE uint32_t group(const char* words, int i, int k) const {
    return reinterpret_cast<const uint32_t*>(words + words_[i])[k >> group_shift_];
  }

  template <class Offset>
  WS_DEVICE uint32_t levels(const Loaded& loaded, int i, int j, Offset offset) const {
    return own_levels<Format>(loaded.vectors[i], j, selector_, offset);
  }

  int group_shift_;
  uint32_t selector_;
  int lines_[2];
  int words_[2];
};

// Transposed, K runs down the stored rows, and each has a scale of its own. ldmatrix gives a lane
// 16 bits from each of two rows.
template <class T, class Format, int Depth>
class Unpacker<T, Format, Depth, true> {
 public:
  static_assert(Depth == kChunkDepth);

  struct Loaded {
    uint32_t words[2][4];
  };

  WS_DEVICE Unpacker(const Weights& weights, int block)
      : shift_(Format::kBits == 4 ? block % 2 * 8 : 0) {
    constexpr CodeTile kTile = code_tile(Format::kBits, Depth, true);
    const int lane = threadIdx.x % kWarpSize;
    const int vector = Format::kBits == 4 ? block / 2 : block;
    line_ = swizzle_bytes(lane * kTile.line_bytes + vector * kVectorBytes, kTile.line_bytes);
    word_pitch_ = weights.word_pitch;
    words_ = lane % 4 * 2 * word_pitch_ + 4 * (16 * block >> weights.group_shift);
  }

  WS_DEVICE Loaded load(const char* shared, int tile, const char* /*words*/, int /*k*/) const {
    constexpr int kLineBytes = kTileOutputs * Format::kBits / 8;
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::load_matrices<true>(loaded.words[i], shared + tile + line_ + 32 * i * kLineBytes);
    return loaded;
  }

  template <class Body>
  WS_DEVICE void with_exactness(const char* words, Body body) const {
    const int j = threadIdx.x % kWarpSize / 4;
    branch_on_exactness<T, Format>(group(words, j, 0), group(words, j, 1), true, body);
  }

  template <bool IsExact>
  WS_DEVICE void unpack(std::bool_constant<IsExact> /*is_exact*/, const Loaded& loaded,
                        const char* words, int /*k*/, Fragments& fragments) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t low = group(words, j, 0);
      const uint32_t high = group(words, j, 1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t codes = loaded.words[j / 4][j % 4] >> (shift_ + i * Format::kBits);
        uint32_t& pair = fragments[j / 2][j % 2 * 2 + i];
        if constexpr (IsExact) {
          pair = Format::weights_of_two(codes, low, high);
        } else {
          pair = bits_of(detail::round_pair(Format::weight(codes, low),
                                            Format::weight(codes >> 16, high), T{}));
        }
      }
    }
  }

 private:
  // Of one of this lane's two rows from 8 j on.
  WS_DEVICE uint32_t group(const char* words, int j, int row) const {
    return *reinterpret_cast<const uint32_t*>(words + words_ + (8 * j + row) * word_pitch_);
  }

  int shift_;
  int line_;
  int words_;
  int word_pitch_;
};

}  // namespace warpsmith::quantized
