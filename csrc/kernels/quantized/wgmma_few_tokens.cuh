// The Hopper kernel's main loop for quantised weights and up to 64 tokens. The instructions that
// unpack the weights bound it, so it leaves their scales out of that.
//
// The tensor cores multiply a run of K, within one group, from the exact levels. The run's products
// are then scaled and added to the accumulators, which are fewer than its weights. While one run is
// multiplied, the next is unpacked.
#pragma once

#include "device/ptx/pinned.cuh"
#include "kernels/quantized/wgmma_mainloop.cuh"

namespace warpsmith::quantized {

// Unpacks a warp's 16 outputs, from a CodeTile with whole 128-byte lines.
template <class Format, int Depth, int Run>
class RunUnpacker {
 public:
  struct Levels {
    uint32_t fragments[Run / 16][4];
    float scales[2];
  };

  // It keeps every address in the first stage's tile, so that a step needs no instruction for them.
  WS_DEVICE RunUnpacker(const Weights& weights, const char* tile, const char* words, int warp)
      : selector_(Format::selector(threadIdx.x % 4)) {
#pragma unroll
    for (int i = 0; i < kChunks * Codes::kLoads; ++i) {
      const int offset = Codes::offset(weights, warp, kSwizzledLineBytes, i % Codes::kLoads) +
                         i / Codes::kLoads * (kSwizzledLineBytes / kChunks);
      sources_[i] = ptx::pinned_shared(tile + swizzle_bytes(offset, kSwizzledLineBytes));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = output_of<false>(weights, warp, i);
#pragma unroll
      for (int run = 0; run < Depth / Run; ++run)
        groups_[i][run] = ptx::pinned_shared(words + line * weights.word_pitch +
                                             4 * (run * Run >> weights.group_shift));
    }
  }

  // `stage` and `slot` count bytes.
  WS_DEVICE void unpack(int stage, int slot, int run, Levels& levels) const {
    Codes codes[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks * Codes::kLoads; ++i) {
      const int k = i / Codes::kLoads * kChunkDepth;
      if (k < (run + 1) * Run && k + kChunkDepth > run * Run)
        codes[i / Codes::kLoads].read(i % Codes::kLoads, sources_[i] + stage);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t group = *reinterpret_cast<const uint32_t*>(groups_[i][run] + slot);
      const auto offset = Format::offset(group);
      levels.scales[i] = Format::scale_of(group);
#pragma unroll
      for (int j = 0; j < Run / 8; ++j) {
        const int eight = run * Run / 8 + j;
        levels.fragments[j / 2][j % 2 * 2 + i] =
            codes[eight / 8].levels(i, eight % 8, selector_, offset);
      }
    }
  }

 private:
  using Codes = ChunkCodes<Format>;
  static constexpr int kChunks = Depth / kChunkDepth;

  uint32_t selector_;
  const char* sources_[kChunks * Codes::kLoads];
  const char* groups_[2][Depth / Run];
};

template <class T, int Tokens>
struct FewTokensMainloop : CodeProducer<Tokens, false> {
  using Shape = TokenShape<Tokens>;
  using Sums = float[Tokens / 2];

  template <class Issued>
  static WS_DEVICE void multiply(const WgmmaParams& params, const Job& job,
                                 typename Shape::Accumulators& sums, Pipeline& pipeline,
                                 const char* ring, int warp, Issued /*all_issued*/) {
    const int group_shift = params.operands.weights.group_shift;
    with_format<T, false>(params.operands.weights, [&](auto format) {
      using Format = decltype(format);
      if constexpr (Format::kBits == 4) {
        if (group_shift >= 7) return run<Format, 128>(params, job, sums[0], pipeline, ring, warp);
      }
      group_shift >= 6 ? run<Format, 64>(params, job, sums[0], pipeline, ring, warp)
                       : run<Format, 32>(params, job, sums[0], pipeline, ring, warp);
    });
  }

 private:
  // The tensor cores must not wait for the scaling. So it is deferred until the next run's products
  // have begun, and no branch separates those from the work that they hide.
  template <class Format, int Run>
  static WS_DEVICE void run(const WgmmaParams& params, const Job& job, Sums& sums,
                            Pipeline& pipeline, const char* ring, int warp) {
    constexpr int kDepth = wgmma_depth(Tokens, Format::kBits);
    constexpr int kRuns = kDepth / Run;
    static_assert(kRuns % 2 == 0);
    using Unpacker = RunUnpacker<Format, kDepth, Run>;
    const GroupRing groups(params, ring);
    const Unpacker weight(params.operands.weights, ring + 2 * Tokens * kDepth, groups.words(0),
                          warp);
    int stage = 0;
    int slot = 0;
    typename Unpacker::Levels runs[2];
    const auto take_stage = [&] {
      stage = pipeline.stage() * params.layout.stage_bytes;
      slot = groups.offset_of(pipeline.slot());
      pipeline.wait_until_full();
    };
    Sums products[2] = {};
    float scales[2] = {};
    const auto add = [&](const Sums& finished) {
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) sums[i] = fmaf(finished[i], scales[i / 2 % 2], sums[i]);
    };
#pragma unroll
    for (float& sum : sums) sum = 0;
    take_stage();
    weight.unpack(stage, slot, 0, runs[0]);
    int left = job.steps;
#pragma unroll 1
    do {
      const TileDescriptor<false, Tokens> input(ring + stage);
      const int taken = pipeline.stage();
      --left;
#pragma unroll
      for (int index = 0; index < kRuns; ++index) {
        const bool is_last = index + 1 == kRuns;
        if (is_last) pipeline.advance();
        if (is_last && left > 0) take_stage();
        Sums& own = products[index % 2];
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < Run / 16; ++i) {
          ptx::wgmma_from_registers<T, false>(own, runs[index % 2].fragments[i],
                                              input.at(0, index * Run + 16 * i), i > 0);
        }
        ptx::wgmma_commit();
        add(products[1 - index % 2]);
        weight.unpack(stage, slot, (index + 1) % kRuns, runs[1 - index % 2]);
        ptx::wgmma_wait<0>();
#pragma unroll
        for (float& product : own) product = ptx::finished(product);
        scales[0] = runs[index % 2].scales[0];
        scales[1] = runs[index % 2].scales[1];
      }
      pipeline.release(taken);
    } while (left > 0);
    add(products[1]);
#pragma unroll
    for (float& sum : sums) sum *= Format::kShrink;
  }
};

}  // namespace warpsmith::quantized
