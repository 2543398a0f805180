// The Hopper kernel's epilogue where the weights are wgmma's first operand. A thread has two
// outputs for some of the tokens: neighbours, or a gate and its factor. It stores them straight
// from its registers, and eight lanes fill a sector.
#pragma once

#include "device/activations.cuh"
#include "device/ptx/wgmma.cuh"
#include "kernels/quantized/fragments.cuh"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {

template <class T, int Tokens, bool Transposed>
class TokenEpilogue {
 public:
  static WS_DEVICE void prepare(const WgmmaParams& /*params*/) {}
  static WS_DEVICE void drain() {}

  // This asks L2 for what finish() will add. It keeps nothing, since the main loop needs the
  // registers.
  WS_DEVICE TokenEpilogue(const WgmmaParams& params, const Job& job, char* /*stagings*/,
                          char* /*staging*/, int warp)
      : problem_(params.problem), weights_(params.operands.weights), job_(job), warp_(warp) {
    const Place own = place();
    if (own.count <= 0) return;
    if (const T* bias = lane() % 2 == 0 ? own.biases[0] : own.biases[1]) ptx::prefetch_to_l2(bias);
    const auto* residual = static_cast<const T*>(problem_.epilogue.residual);
    const int end = residual == nullptr ? 0 : smaller(job.column + Tokens, problem_.n);
#pragma unroll 1
    for (int token = job.column + lane(); token < end; token += kWarpSize)
      ptx::prefetch_to_l2(residual + offset_of(own, token));
  }

  WS_DEVICE bool is_outside() const { return __all_sync(0xffffffffU, place().count <= 0); }

  // A rolled loop takes up to 32 tokens at a time.
  WS_DEVICE void finish(float (&sums)[1][Tokens / 2]) const {
    const Place own = place();
    const float biases[] = {to_float(own.biases[0] == nullptr ? T() : *own.biases[0]),
                            to_float(own.biases[1] == nullptr ? T() : *own.biases[1])};
#pragma unroll 1
    for (int part = 0; part < Tokens / kPartTokens; ++part) {
      const int first = job_.column + part * kPartTokens;
      if (first >= problem_.n) break;
      float values[kPartTokens / 2];
      ptx::read_part(sums, part, values);
      float results[kOwn][2];
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i)
        results[i / 4 * 2 + i % 2][i / 2 % 2] = values[i] + biases[i / 2 % 2];
      if (!Transposed && problem_.epilogue.activates) activate(results, own.count);
      store(results, own, first + lane() % 4 * 2);
    }
  }

 private:
  static constexpr int kPartTokens = smaller(Tokens, 32);
  static constexpr int kOwn = kPartTokens / 4;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  // Of this thread's results for any token.
  struct Place {
    int column;
    int count;
    const T* biases[2];
  };

  WS_DEVICE Place place() const {
    const bool gated = weights_.gated;
    const HalfTile first = weights_.half_of(job_.row, 0);
    const int row = first.row + output_of<Transposed>(weights_, ptx::opaque(warp_), 0);
    const int count = smaller(weights_.widths[first.weight] - row, gated ? 1 : 2);
    const auto bias_of = [&](int weight, int next) {
      const auto* bias = static_cast<const T*>(weights_.rows[weight].bias);
      return !Transposed && bias != nullptr && next < count ? bias + row + next : nullptr;
    };
    return {weights_.output_starts[first.weight] + row,
            count,
            {bias_of(first.weight, 0), bias_of(gated ? 1 : first.weight, gated ? 0 : 1)}};
  }

  WS_DEVICE int64_t offset_of(const Place& own, int token) const {
    return int64_t{token} * weights_.output_pitch + own.column;
  }

  WS_DEVICE void activate(float (&results)[kOwn][2], int count) const {
    // Each turn activates the first of a pair, and then the two change places.
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      with_activation<T>(problem_.epilogue.activation, [&](auto activation) {
#pragma unroll
        for (auto& pair : results) pair[0] = activation.value(pair[0]);
      });
#pragma unroll
      for (auto& pair : results) {
        const float first = pair[0];
        pair[0] = problem_.epilogue.gated ? first * pair[1] : count == 2 ? pair[1] : first;
        pair[1] = first;
      }
    }
  }

  WS_DEVICE void store(float (&results)[kOwn][2], const Place& own, int first) const {
    const bool in_pairs = own.count == 2 && (weights_.output_pitch | own.column) % 2 == 0;
    const int tokens = own.count > 0 ? problem_.n - first : 0;
    const auto token_of = [](int i) { return i / 2 * 8 + i % 2; };
    if (const auto* residual = static_cast<const T*>(problem_.epilogue.residual)) {
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        const bool exists = token_of(i / 2) < tokens && i % 2 < own.count;
        const T value = exists ? residual[offset_of(own, first + token_of(i / 2)) + i % 2] : T();
        results[i / 2][i % 2] += to_float(value);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      T* target = static_cast<T*>(problem_.epilogue.output) + offset_of(own, first + token_of(i));
      const Pack<T, 2> pair = narrow<T>(results[i]);
      const bool exists = token_of(i) < tokens;
      if (exists && in_pairs) store_pack(target, pair);
      if (exists && !in_pairs) target[0] = pair[0];
      if (exists && !in_pairs && own.count == 2) target[1] = pair[1];
    }
  }

  const matmul::Problem& problem_;
  const Weights& weights_;
  const Job& job_;
  int warp_;
};

}  // namespace warpsmith::quantized
