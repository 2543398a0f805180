// One step's weights, in a warp's registers, so that their stage can be filled again at once.
//
// Of each unit, lane l has eight weights from rows l / 4 and l / 4 + 8 of the tile.
#pragma once

#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/projection/codes.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

template <class T, int Bits, int RunUnits, bool IsFp8>
class StepWeights {
 public:
  WS_DEVICE explicit StepWeights(const char* stage) {
    const int row = lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* lines = stage + half * kTilePairs * kLineBytes;
      if constexpr (Bits == 4) {
        // A unit is one vector, which is a row of one of ldmatrix's matrices.
#pragma unroll
        for (int unit = 0; unit < kUnits; unit += 4) {
          ptx::load_matrices<false>(
              reinterpret_cast<uint32_t (&)[4]>(words_[half][unit]),
              lines + lane() % 8 * kLineBytes +
                  swizzled(Bits, lane() % 8, unit + lane() / 8) * kVectorBytes);
        }
      } else {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          words_[half][unit] = reinterpret_cast<const Words*>(lines + row * kLineBytes +
                                                              swizzled(Bits, row, unit * Bits / 4) *
                                                                  kVectorBytes)[lane() % 4];
        }
      }
      const auto* groups = reinterpret_cast<const uint32_t*>(stage + kTileRows * kLineBytes);
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        groups_[half][run] = Bits < 16 ? groups[run * kTileRows + half * kTilePairs + row] : 0;
    }
  }

  // The weights are the left operand of mma, and `input` is this lane's column of the right.
  WS_DEVICE void add_products(float (&sums)[4], const T* input) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Codes<T, Bits, IsFp8> upper(groups_[0][run]);
      const Codes<T, Bits, IsFp8> lower(groups_[1][run]);
      // Two chains of products hide each other's latency.
      float parts[2][4] = {};
#pragma unroll
      for (int unit = run * RunUnits; unit < (run + 1) * RunUnits; ++unit) {
        const Words& above = words_[0][unit];
        const Words& below = words_[1][unit];
        const Pack<T> x = load_pack<8>(input + unit * kUnitDepth + lane() % 4 * 8);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          ptx::mma<T>(parts[i / 2],
                      {upper.pair(above, i), lower.pair(below, i), upper.pair(above, i + 1),
                       lower.pair(below, i + 1)},
                      x.words[i], x.words[i + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t group = groups_[i / 2][run];
        const float scale = Bits == 16 ? 1.0F : IsFp8 ? __uint_as_float(group) : scale_of(group);
        sums[i] = fmaf(parts[0][i] + parts[1][i], scale, sums[i]);
      }
    }
  }

 private:
  using Words = typename Codes<T, Bits, IsFp8>::Words;
  static constexpr int kUnits = step_depth(Bits) / kUnitDepth;
  static constexpr int kRuns = kUnits / RunUnits;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  Words words_[2][kUnits];
  uint32_t groups_[2][kRuns];
};

}  // namespace warpsmith::projection
