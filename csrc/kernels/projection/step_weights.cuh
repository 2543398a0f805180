// One step's weights, in a warp's registers, so that their stage can be filled again at once.
//
// Of each unit, lane l has eight weights from rows l / 4 and l / 4 + 8 of the tile.
#pragma once

#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"
#include "device/reducers.cuh"
#include "kernels/projection/formats.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

template <class T, class Format, int RunUnits>
class StepWeights {
 public:
  // A lane's sums are of its two rows of the tile, for the input's rows 2 (l % 4) and the next.
  using Sums = float[4];
  static WS_DEVICE Pack<float> of_lane(const Sums& sums) {
    constexpr float kShrink = Format::kShrink;
    return Pack<float>::of(
        {sums[0] * kShrink, sums[1] * kShrink, sums[2] * kShrink, sums[3] * kShrink});
  }

  // In the staged input. The products of rows that do not exist are dropped.
  static WS_DEVICE int first_element(int pitch, int rows) {
    if constexpr (kBits == 4) return smaller(lane() % 8, rows - 1) * pitch + lane() / 8 * 8;
    return smaller(lane() / 4, rows - 1) * pitch + lane() % 4 * 8;
  }

  WS_DEVICE explicit StepWeights(const char* stage) {
    const int row = lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* lines = stage + half * kTilePairs * kLineBytes;
      if constexpr (kBits == 4) {
        // A unit is one vector, which is a row of one of ldmatrix's matrices.
#pragma unroll
        for (int unit = 0; unit < kUnits; unit += 4) {
          ptx::load_matrices<false>(
              reinterpret_cast<uint32_t (&)[4]>(words_[half][unit]),
              lines + lane() % 8 * kLineBytes +
                  swizzled(kBits, lane() % 8, unit + lane() / 8) * kVectorBytes);
        }
      } else {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          words_[half][unit] = reinterpret_cast<const Words*>(
              lines + row * kLineBytes +
              swizzled(kBits, row, unit * kBits / 4) * kVectorBytes)[lane() % 4];
        }
      }
      const auto* groups = reinterpret_cast<const uint32_t*>(stage + kTileRows * kLineBytes);
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        groups_[half][run] = kBits < 16 ? groups[run * kTileRows + half * kTilePairs + row] : 0;
    }
  }

  // The weights are the left operand of mma. `input` is at this lane's first element.
  WS_DEVICE void add_products(Sums& sums, const T* input, int /*pitch*/, int /*rows*/) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto upper = Format::offset(groups_[0][run]);
      const auto lower = Format::offset(groups_[1][run]);
      // Two chains of products hide each other's latency. With two runs or eight, each is one
      // chain.
      constexpr int kChains = kRuns == 2 || kRuns == 8 ? 1 : 2;
      float parts[kChains][4] = {};
#pragma unroll
      for (int unit = run * RunUnits; unit < (run + 1) * RunUnits; ++unit) {
        const Words& above = words_[0][unit];
        const Words& below = words_[1][unit];
        const Pack<T> x = factors(input + unit * kUnitDepth);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          ptx::mma<T>(
              parts[i / 2 % kChains],
              {Format::levels_of_eight(above, i, upper), Format::levels_of_eight(below, i, lower),
               Format::levels_of_eight(above, i + 1, upper),
               Format::levels_of_eight(below, i + 1, lower)},
              x.words[i], x.words[i + 1]);
        }
      }
      const float scales[] = {Format::scale_of(groups_[0][run]), Format::scale_of(groups_[1][run])};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float part = kChains == 1 ? parts[0][i] : parts[0][i] + parts[kChains - 1][i];
        sums[i] = fmaf(part, scales[i / 2], sums[i]);
      }
    }
  }

 private:
  using Words = typename Format::Eight;
  static constexpr int kBits = Format::kBits;
  static constexpr int kUnits = step_depth(kBits) / kUnitDepth;
  static constexpr int kRuns = kUnits / RunUnits;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  // The elements of the input that this lane's eight weights multiply.
  static WS_DEVICE Pack<T> factors(const T* input) {
    if constexpr (kBits != 4) return load_pack<8>(input);
    Pack<T> pairs;
    ptx::load_matrices<false>(pairs.words, input);
    return pairs;
  }

  Words words_[2][kUnits];
  uint32_t groups_[2][kRuns];
};

// float32 has no tensor cores that keep its bits. A lane multiplies its weights with every row of
// the input, and the four lanes that share a row of the tile add up their sums at its end.
template <>
class StepWeights<float, PlainFormat<float>, 1> {
 public:
  using Sums = float[kMostBlockRows][2];

  static WS_DEVICE Pack<float> of_lane(Sums& sums) {
    float own[4] = {};
#pragma unroll
    for (int row = 0; row < kMostBlockRows; ++row) {
      warp_reduce_each<Sum>(sums[row], 4);
      if (threadIdx.x % 4 != row / 2) continue;
      own[row % 2] = sums[row][0];
      own[row % 2 + 2] = sums[row][1];
    }
    return Pack<float>::of(own);
  }

  static WS_DEVICE int first_element(int /*pitch*/, int /*rows*/) { return threadIdx.x % 4 * 4; }

  WS_DEVICE explicit StepWeights(const char* stage) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x % kWarpSize / 4 + i / 2 * kTilePairs;
      const int vector = swizzled(32, row, i % 2 * 4 + threadIdx.x % 4);
      weights_[i / 2][i % 2] =
          reinterpret_cast<const Pack<float>*>(stage + row * kLineBytes)[vector];
    }
  }

  WS_DEVICE void add_products(Sums& sums, const float* input, int pitch, int rows) const {
#pragma unroll
    for (int row = 0; row < kMostBlockRows; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pack<float> x = load_pack<4>(input + row * pitch + 16 * i);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          sums[row][j % 2] = fmaf(weights_[j % 2][i][j / 2], x[j / 2], sums[row][j % 2]);
      }
    }
  }

 private:
  Pack<float> weights_[2][2];
};

}  // namespace warpsmith::projection
