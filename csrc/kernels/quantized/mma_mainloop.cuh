// Quantised weights through mma.sync, for every GPU but Hopper. The weights are the first operand,
// and each of four warps unpacks 32 of the tile's 128 outputs, for all of its 32 or 128 tokens.
// Memory bounds the smaller tile, and the tensor cores the larger.
#pragma once

#include "device/fragment_tile.cuh"
#include "kernels/quantized/fragments.cuh"
#include "kernels/quantized/line_copier.cuh"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {

// A stage has the input's tile and then the CodeTile.
template <class T, int Tokens, bool Transposed, class InputCopier>
class MmaMainloop {
 public:
  using Operands = Weights;
  using Accumulators = float[2][Tokens / 8][4];
  static constexpr bool kIsSupported = ptx::kHasMma<T>;
  static constexpr int kRows = Tokens;
  static constexpr int kThreads = kMmaThreads;
  static constexpr int kBlocksAnSm = mma_blocks_an_sm(Tokens);
  static constexpr int kStages = mma_stages(Tokens, kCodeCapability);
  static constexpr int kLeastStageBytes = mma_stage_bytes(Tokens, 4);
  static constexpr int kMostStageBytes = mma_stage_bytes(Tokens, 8);
  static constexpr int kRingBytes = kStages * kLeastStageBytes;

  template <class Problem, class AnyJob>
  WS_DEVICE MmaMainloop(const Problem& problem, const Weights& weights, const AnyJob& job)
      : weights_(weights),
        lines_(weights, (job.column + (Transposed ? 0 : job.batch * weights.batch_rows))
                            << int{weights.gated}),
        input_(problem, job) {}

  template <class Problem, class Loading>
  WS_DEVICE void multiply(const Problem& /*problem*/, const Job& job, Accumulators& sums,
                          Loading while_loading) {
    char* const ring = dynamic_shared<char>();
    const int stage_bytes = weights_.bits == 4 ? kLeastStageBytes : kMostStageBytes;
    const int first_k =
        job.first_step * kChunkDepth + (Transposed ? job.batch * weights_.batch_rows : 0);
    while_loading();
    int current = 1;
    int last = 0;
    // The first turns only fill the ring.
#pragma unroll 1
    for (int step = 1 - kStages; step < job.steps; ++step) {
      ptx::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      if (const int ahead = step + kStages - 1; ahead < job.steps)
        fetch(ring + last * stage_bytes, first_k + ahead * kChunkDepth);
      ptx::commit_copies();
      if (step >= 0) add_step(ring, current * stage_bytes, sums);
      last = current;
      current = current + 1 == kStages ? 0 : current + 1;
    }
  }

  template <class Tile>
  WS_DEVICE void write(const Accumulators& sums, int first_row) const {
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      if (8 * j / Tile::kRows * Tile::kRows != first_row) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        Tile::at(8 * j % Tile::kRows + threadIdx.x % 4 * 2 + i % 2,
                 output_of<Transposed>(weights_, block(i / 4), i / 2 % 2)) = sums[i / 4][j][i % 4];
      }
    }
  }

 private:
  using Input = FragmentTile<T, Tokens, kChunkDepth, false>;

  static WS_DEVICE int block(int i) { return threadIdx.x / kWarpSize * 2 + i; }

  WS_DEVICE void fetch(char* stage, int k) {
    input_.copy(*reinterpret_cast<Input*>(stage), 0, 0, 1);
    char* tile = stage + sizeof(Input);
    weights_.bits == 4 ? lines_.template copy_codes<4>(tile, k)
                       : lines_.template copy_codes<8>(tile, k);
    lines_.copy_groups(tile, k);
  }

  WS_DEVICE void add_step(const char* ring, int stage, Accumulators& sums) const {
    const int tile = stage + sizeof(Input);
    Fragments left[2];
    with_format<T>(weights_, [&](auto format) {
      constexpr int kCodeBytes =
          code_tile(decltype(format)::kBits, kChunkDepth, Transposed).code_bytes();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Unpacker<T, decltype(format), kChunkDepth, Transposed> weight(weights_,
                                                                            ptx::opaque(block(i)));
        const char* words = ring + tile + kCodeBytes;
        const auto loaded = weight.load(ring, tile, words, 0);
        weight.with_exactness(
            words, [&](auto is_exact) { weight.unpack(is_exact, loaded, words, 0, left[i]); });
      }
    });
    const auto& input = *reinterpret_cast<const Input*>(ring + stage);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int j = 0; j < Tokens / 16; ++j) {
        uint32_t right[4];
        input.template load</*Right=*/true>(right, 0, 16 * j, 16 * k);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::mma<T>(sums[i % 2][2 * j + i / 2], left[i % 2][k], right[i / 2 * 2],
                      right[i / 2 * 2 + 1]);
      }
    }
  }

  const Weights& weights_;
  LineCopier<Transposed, kThreads> lines_;
  InputCopier input_;
};

}  // namespace warpsmith::quantized
