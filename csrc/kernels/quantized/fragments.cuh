// From a CodeTile in shared memory to a warp's first operand: 16 of the tile's outputs, by 64 of K.
// mma and wgmma take it in the same registers, so both main loops use this.
//
// The codes lie in their natural order, and so does the input. A lane therefore reads whole vectors
// of codes, which its quad shares, and picks its own bytes from them.
#pragma once

#include "core/swizzle.h"
#include "device/ptx/async_copy.cuh"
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

// For four products, each as ptx::mma takes it.
using Fragments = uint32_t[4][4];

// A lane has two of the tile's outputs: neighbours or, if gated, a gate and its factor. `block` is
// which 16 of them the warp has.
template <bool Transposed>
WS_DEVICE int output_of(const Weights& weights, int block, int second) {
  const int quad = threadIdx.x % kWarpSize / 4;
  if (Transposed && weights.bits == 4) return block / 2 * 32 + 4 * quad + block % 2 * 2 + second;
  if (!Transposed && weights.gated) return 8 * block + quad + second * kHalfLines;
  return 16 * block + 2 * quad + second;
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
      words_[i] = kTile.code_bytes() + (4 * line << weights.tile.word_shift);
    }
  }

  // The tile begins `tile` bytes into `shared`, and `k` is within it.
  WS_DEVICE Loaded load(const char* shared, int tile, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < Format::kBits / 2; ++j) {
        const int offset = (tile + lines_[i]) ^ (k * Format::kBits / 8 + j * kVectorBytes);
        loaded.vectors[i][j] = *reinterpret_cast<const uint4*>(shared + offset);
      }
      loaded.groups[i] = group(shared + tile, i, k);
    }
    return loaded;
  }

  // A weight is rounded once. That takes one product in T where T holds the scale, and float32
  // otherwise. Groups of 32 take the second way too.
  WS_DEVICE void unpack(const Loaded& loaded, const char* tile, int k, Fragments& fragments) const {
    Pair<T> scales[2];
    const bool first_is_exact = Format::narrow_scale(loaded.groups[0], scales[0]);
    const bool second_is_exact = Format::narrow_scale(loaded.groups[1], scales[1]);
    const bool is_exact = first_is_exact && second_is_exact;
    if (__builtin_expect(is_exact_everywhere(is_exact && group_shift_ > 5), 1)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto offset = Format::offset(loaded.groups[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          fragments[j / 2][j % 2 * 2 + i] =
              bits_of(__hmul2(projection::as_pair<T>(levels(loaded, i, j, offset)), scales[i]));
      }
      return;
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = part % 2;
      const uint32_t word = part < 2 ? loaded.groups[i] : group(tile, i, k + 32);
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
  static WS_DEVICE bool is_exact_everywhere(bool is_exact) {
    return !std::is_same_v<Format, Fp8Format<T>> && __all_sync(0xffffffffU, is_exact);
  }

  WS_DEVICE uint32_t group(const char* tile, int i, int k) const {
    return reinterpret_cast<const uint32_t*>(tile + words_[i])[k >> group_shift_];
  }

  // This lane's two of output i's codes from 8 j on.
  template <class Offset>
  WS_DEVICE uint32_t levels(const Loaded& loaded, int i, int j, Offset offset) const {
    const auto word = [&](int index) {
      const uint4& vector = loaded.vectors[i][index / 4];
      return index % 4 == 0   ? vector.x
             : index % 4 == 1 ? vector.y
             : index % 4 == 2 ? vector.z
                              : vector.w;
    };
    const uint32_t bytes = Format::kBits == 4
                               ? ptx::permute_bytes(word(j), 0, selector_)
                               : ptx::permute_bytes(word(2 * j), word(2 * j + 1), selector_);
    return Format::levels_of_two(bytes, offset);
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
    word_pitch_ = 4 << weights.tile.word_shift;
    words_ =
        kTile.code_bytes() + lane % 4 * 2 * word_pitch_ + 4 * (16 * block >> weights.group_shift);
  }

  WS_DEVICE Loaded load(const char* shared, int tile, int /*k*/) const {
    constexpr int kLineBytes = kTileOutputs * Format::kBits / 8;
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::load_matrices<true>(loaded.words[i], shared + tile + line_ + 32 * i * kLineBytes);
    return loaded;
  }

  WS_DEVICE void unpack(const Loaded& loaded, const char* tile, int /*k*/,
                        Fragments& fragments) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t codes = loaded.words[j / 4][j % 4] >> shift_;
      const auto group = [&](int row) {
        return *reinterpret_cast<const uint32_t*>(tile + words_ + (8 * j + row) * word_pitch_);
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        fragments[j / 2][j % 2 * 2 + i] = bits_of(
            detail::round_pair(Format::weight(codes >> i * Format::kBits, group(0)),
                               Format::weight(codes >> (16 + i * Format::kBits), group(1)), T{}));
      }
    }
  }

 private:
  int shift_;
  int line_;
  int words_;
  int word_pitch_;
};

// `Threads` threads copy a step's group words to its tile. Their rows need not be aligned, which
// rules TMA out. Words that do not exist arrive as zeros.
template <bool Transposed, int Threads>
WS_DEVICE void copy_groups(const Weights& weights, char* tile, int tile_start, int step) {
  const int thread = threadIdx.x % Threads;
  const int shift = weights.tile.word_shift;
  const int k = step * weights.depth;
  const int group =
      ((Transposed ? tile_start : k) >> weights.group_shift) + (thread & ((1 << shift) - 1));
  const int words = kHalfLines << shift;  // of a half
#pragma unroll
  for (int half = 0; half < (Transposed ? 1 : 2); ++half) {
    const HalfTile first = Transposed ? HalfTile{0, k} : weights.half_of(tile_start, half);
    const projection::Rows& rows = weights.rows[first.weight];
    auto* target = reinterpret_cast<float*>(tile + weights.tile.code_bytes()) + half * words;
#pragma unroll 1
    for (int i = thread; i < words; i += Threads) {
      const int row = first.row + (i >> shift);
      ptx::copy_async_or_zero(
          target + i, reinterpret_cast<const float*>(rows.groups) + row * rows.groups_pitch + group,
          row < rows.count && group < weights.row_groups);
    }
  }
}

}  // namespace warpsmith::quantized
