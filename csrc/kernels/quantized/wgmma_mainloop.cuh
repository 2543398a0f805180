// The Hopper kernel's main loop for quantised weights. wgmma takes its first operand from
// registers, so that is the weights, and the input's rows (the tokens) are its N.
//
// Each consumer warp unpacks 16 of the tile's 128 outputs, 64 of K at a time, while the products of
// the 64 before them run. This loop takes 128 or 256 tokens, and the tensor cores bound it.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/quantized/fragments.cuh"
#include "kernels/quantized/wgmma_producer.cuh"

namespace warpsmith::quantized {

template <int Tokens>
struct TokenShape {
  static constexpr int kGroups = 2;
  static constexpr int kGroupRows = kTileOutputs / kGroups;
  static constexpr int kRows = kTileOutputs;
  static constexpr int kColumns = Tokens;
  static constexpr int kBlocks = 1;
  static constexpr int kThreads = kWgmmaThreads;
  static constexpr int kBlocksAnSm = 1;
  static constexpr bool kAlternating = false;
  static constexpr bool kMovesRegisters = true;
  static constexpr bool kCanPair = false;
  using Accumulators = float[1][Tokens / 2];
};

template <class T, int Tokens, bool Transposed>
struct RegisterMainloop : CodeProducer<Tokens, Transposed> {
  using Shape = TokenShape<Tokens>;

  // fp8 weights come here only for the gradient, since their forward products are in fp8.
  template <class Issued>
  static WS_DEVICE void multiply(const WgmmaParams& params, const Job& job,
                                 typename Shape::Accumulators& sums, Pipeline& pipeline,
                                 const char* ring, int warp, Issued /*all_issued*/) {
    with_format<T, Transposed>(params.operands.weights, [&](auto format) {
      run<decltype(format)>(params, job.steps, sums[0], pipeline, ring, warp);
    });
  }

 private:
  template <class Format>
  static WS_DEVICE void run(const WgmmaParams& params, int steps, float (&sums)[Tokens / 2],
                            Pipeline& pipeline, const char* ring, int warp) {
    constexpr int kDepth = wgmma_depth(Tokens, Format::kBits);
    constexpr int kChunks = kDepth / kChunkDepth;
    constexpr int kCodeBytes = code_tile(Format::kBits, kDepth, Transposed).code_bytes();
    const Unpacker<T, Format, kDepth, Transposed> weight(params.operands.weights,
                                                         ptx::opaque(warp));
    Fragments fragments[2];
    int last = -1;
    int step = 0;
#pragma unroll 1
    do {
      const int stage = pipeline.stage() * params.layout.stage_bytes;
      const int tile = stage + 2 * Tokens * kDepth;
      const TileDescriptor<false, Tokens> input(ring + stage);
      pipeline.wait_until_full();
      const char* words =
          Transposed ? ring + tile + kCodeBytes : GroupRing(params, ring).words(pipeline.slot());
      auto loaded = weight.load(ring, tile, words, 0);
      // One branch for the whole step: one in each chunk would cost a tenth of the time.
      weight.with_exactness(words, [&](auto is_exact) {
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const int k = chunk * kChunkDepth;
          weight.unpack(is_exact, loaded, words, k, fragments[chunk % 2]);
          if (chunk + 1 < kChunks) loaded = weight.load(ring, tile, words, k + kChunkDepth);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            ptx::wgmma_from_registers<T, false>(sums, fragments[chunk % 2][i],
                                                input.at(0, k + 16 * i), step > 0 || k + i > 0);
          }
          ptx::wgmma_commit();
          // That frees the other fragments. With one chunk a step, the other warpgroup's products
          // last long enough to hide the unpacking.
          ptx::wgmma_wait<(kChunks > 1 ? 1 : 0)>();
          if (chunk == 0) pipeline.release(kChunks > 1 ? last : pipeline.stage());
        }
      });
      last = pipeline.stage();
      pipeline.advance();
    } while (++step < steps);
    if constexpr (kChunks > 1) {
      ptx::wgmma_wait<0>();
      pipeline.release(last);
    }
  }
};

}  // namespace warpsmith::quantized
