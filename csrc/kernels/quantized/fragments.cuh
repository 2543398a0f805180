// From a CodeTile in shared memory to a warp's first operand: 16 of the tile's outputs, by 64 of K.
// mma and wgmma take it in the same registers, so both main loops use this.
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

WS_DEVICE int own_quad() {
  return threadIdx.x % kWarpSize / 4;
}

// The eight lines that a warp reads together must differ in their swizzle, or they share banks. So
// half of the lanes take their two neighbouring outputs in the other order.
template <bool Transposed>
WS_DEVICE bool is_reversed(const Weights& weights, int quad = own_quad()) {
  return !Transposed && !weights.gated && quad >= 4;
}

// A lane has two of the tile's outputs: neighbours, or a gate and its factor. Transposed 4-bit
// codes give it two that are 8 apart. `block` is which 16 of the outputs the warp has.
template <bool Transposed>
WS_DEVICE int output_of(const Weights& weights, int block, int second, int quad = own_quad()) {
  if (Transposed && weights.bits == 4) return 16 * block + 8 * second + quad;
  if (!Transposed && weights.gated) return 8 * block + quad + second * kHalfLines;
  return 16 * block + 2 * quad + (second ^ int{is_reversed<Transposed>(weights, quad)});
}

// A lane's codes for kChunkDepth of K. With 8 bits it reads whole vectors, which its quad shares,
// and picks its own bytes from them.
template <class Format, int Bits = Format::kBits>
struct ChunkCodes {
  static constexpr int kLoads = 8;
  Pack<uint32_t> vectors[kLoads];

  // Of one load in the tile's first chunk, before the swizzle.
  static WS_DEVICE int offset(const Weights& weights, int block, int line_bytes, int load) {
    return output_of<false>(weights, block, load / 4) * line_bytes + load % 4 * kVectorBytes;
  }

  WS_DEVICE void read(int load, const char* source) {
    vectors[load] = *reinterpret_cast<const Pack<uint32_t>*>(source);
  }

  // Of output i: this lane's two of the codes from 8 j on.
  template <class Offset>
  WS_DEVICE uint32_t levels(int i, int j, uint32_t selector, Offset offset) const {
    const uint32_t* words = vectors[4 * i + j / 2].words + j % 2 * 2;
    return Format::levels_of_two(ptx::permute_bytes(words[0], words[1], selector), offset);
  }
};

// 4-bit codes are in fragment order, so one ldmatrix hands each lane its own.
template <class Format>
struct ChunkCodes<Format, 4> {
  static constexpr int kLoads = 1;
  uint32_t words[4];

  static WS_DEVICE int offset(const Weights& weights, int block, int line_bytes, int /*load*/) {
    const int lane = threadIdx.x % kWarpSize;
    return output_of<false>(weights, block, lane / 8 % 2, lane % 8) * line_bytes +
           lane / 16 * kVectorBytes;
  }

  WS_DEVICE void read(int /*load*/, const char* source) {
    ptx::load_matrices<false>(words, source);
  }

  template <class Offset>
  WS_DEVICE uint32_t levels(int i, int j, uint32_t /*selector*/, Offset offset) const {
    return Format::levels_of_eight(words[j / 4 * 2 + i], j % 4, offset);
  }
};

template <class T, class Format, int Depth, bool Transposed>
class Unpacker {
 public:
  using Codes = ChunkCodes<Format>;
  struct Loaded {
    Codes codes;
    uint32_t groups[2];
  };

  WS_DEVICE Unpacker(const Weights& weights, int block)
      : group_shift_(weights.group_shift), selector_(Format::selector(threadIdx.x % 4)) {
    constexpr CodeTile kTile = code_tile(Format::kBits, Depth, false);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = Codes::offset(weights, block, kTile.line_bytes, 4 * i);
      lines_[i] = swizzle_bytes(first, kTile.line_bytes);
      words_[i] = output_of<false>(weights, block, i) * weights.word_pitch;
    }
  }

  // The tile begins `tile` bytes into `shared`, and `k` is within it. Its groups begin at `words`.
  WS_DEVICE Loaded load(const char* shared, int tile, const char* words, int k) const {
    Loaded loaded;
#pragma unroll
    for (int j = 0; j < Codes::kLoads; ++j) {
      const int along = k * Format::kBits / 8 + j % 4 * kVectorBytes;
      loaded.codes.read(j, shared + ((tile + lines_[j / 4]) ^ along));
    }
    loaded.groups[0] = group(words, 0, k);
    loaded.groups[1] = group(words, 1, k);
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
        fragments[j / 2][j % 2 * 2 + i] = bits_of(
            __hmul2(projection::as_pair<T>(loaded.codes.levels(i, j, selector_, offset)), scale));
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
        const float2 wide = detail::widen_pair(loaded.codes.levels(i, j, selector_, offset), T{});
        fragments[j / 2][j % 2 * 2 + i] =
            bits_of(detail::round_pair(wide.x * scale, wide.y * scale, T{}));
      }
    }
  }

 private:
  WS_DEVICE uint32_t group(const char* words, int i, int k) const {
    return reinterpret_cast<const uint32_t*>(words + words_[i])[k >> group_shift_];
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
    const int j = own_quad();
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
