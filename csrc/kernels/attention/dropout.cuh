// Which weights dropout keeps. That depends only on the seed and on a weight's place, so every
// kernel draws the same, and the backward pass needs no stored mask.
//
// For each 16 queries by 16 keys, a lane draws 128 bits: 16 for each of its eight weights, as
// fragment.cuh lays them out with the queries as rows. ops/_attention_dropout.py does the same.
#pragma once

#include "device/fragment.cuh"
#include "device/philox.cuh"
#include "device/ptx/logic.cuh"
#include "device/ptx/matrix_move.cuh"
#include "kernels/attention/problem.h"

namespace warpsmith::attention {

// A bit for each of a lane's `Count` weights. Drawing needs no scores, so it can run during a GEMM.
template <int Count, bool RowsAreKeys>
class KeptWeights {
 public:
  // `row` is the warp's first.
  WS_DEVICE void draw(const Problem& problem, int sample, int head, int row, int column) {
    const Dropout& dropout = problem.dropout;
    const uint2 seed = *static_cast<const uint2*>(dropout.seed);
    const uint32_t matrix = sample * problem.heads + head;
    // Added to 15 random bits, it carries into the 16th unless they are below the threshold.
    const uint32_t carries = (kDropoutLevels - dropout.threshold) * 0x10001U;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      uint32_t bits = 0;
#pragma unroll 2
      for (int block = 0; block < kBlocksInWord; ++block) {
        const uint32_t down = static_cast<uint32_t>(row) / 16;
        const uint32_t across = static_cast<uint32_t>(column) / 16 + word * kBlocksInWord + block;
        uint32_t pairs[4] = {(RowsAreKeys ? down : across) * kWarpSize + lane(),
                             RowsAreKeys ? across : down, matrix ^ seed.x, seed.y};
        philox(pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t pair = pairs[RowsAreKeys ? i % 2 * 2 + i / 2 : i];
          bits = bits >> 1 | (((pair & 0x7fff7fffU) + carries) & 0x80008000U);
        }
      }
      // Each half of a word has the flags of one place in up to sixteen 8 x 8 matrices.
      if (RowsAreKeys) bits = ptx::transposed_matrix(bits);
      words_[word] = Count == 4 && column % 16 != 0 ? bits >> 2 : bits;
    }
  }

  WS_DEVICE bool has(int i) const {
    return (words_[i / 32] & 1U << (i % 2 * 16 + bit_of(i / 2))) != 0;
  }

  WS_DEVICE void drop_others(float (&values)[Count], float factor = 1) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = has(i) ? values[i] * factor : 0.0F;
  }

  // The same for weights that are rounded to pairs already, and so take half the registers.
  template <int Steps>
  WS_DEVICE void drop_others(uint32_t (&operands)[Steps][4]) const {
    static_assert(8 * Steps == Count);
#pragma unroll
    for (int pair = 0; pair < Count / 2; ++pair) {
      // The two flags become the signs of bytes 0 and 2, or of 1 and 3, and each then fills a half.
      const int bit = bit_of(pair);
      const uint32_t signs = words_[pair / 16] << (7 - bit % 8);
      operands[pair / 4][pair % 4] &= ptx::permute_bytes(signs, 0, bit < 8 ? 0xaa88 : 0xbb99);
    }
  }

 private:
  // Of a pair's flags, in each half of their word.
  static WS_DEVICE int bit_of(int pair) { return 16 - 4 * kBlocksInWord + pair % 16; }

  static_assert(Count % 32 == 0 || (Count < 32 && Count % 8 == 0) || (Count == 4 && !RowsAreKeys));
  static constexpr int kWords = (Count + 31) / 32;
  static constexpr int kBlocksInWord = (Count / kWords + 7) / 8;
  uint32_t words_[kWords] = {};
};

}  // namespace warpsmith::attention
