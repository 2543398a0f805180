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

  // This asks L2 for what finish() will add. With many tokens it keeps nothing, since the main loop
  // needs the registers.
  WS_DEVICE TokenEpilogue(const WgmmaParams& params, const Job& job, char* /*stagings*/,
                          char* /*staging*/, int warp)
      : problem_(params.problem),
        weights_(params.operands.weights),
        job_(job),
        warp_(warp),
        kept_(find_place()) {
    const int end = kept_.residual == nullptr || kept_.count <= 0
                        ? 0
                        : smaller(Tokens, problem_.n - job.column);
#pragma unroll 1
    for (int token = lane(); token < end; token += kWarpSize)
      ptx::prefetch_to_l2(kept_.residual + int64_t{token} * weights_.output_pitch);
  }

  WS_DEVICE bool is_outside() const { return __all_sync(0xffffffffU, place().count <= 0); }

  // A rolled loop takes up to 32 tokens at a time.
  WS_DEVICE void finish(float (&sums)[1][Tokens / 2]) const {
    const Place own = place();
    const bool reversed = is_reversed<Transposed>(weights_);
#pragma unroll 1
    for (int part = 0; part < Tokens / kPartTokens; ++part) {
      if (job_.column + part * kPartTokens >= problem_.n) break;
      float values[kPartTokens / 2];
      ptx::read_part(sums, part, values);
      if (are_apart()) make_neighbours(values);
      float results[kOwn][2];
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        results[i / 4 * 2 + i % 2][i / 2 % 2] =
            (reversed ? values[i ^ 2] : values[i]) + to_float(own.biases[i / 2 % 2]);
      }
      if (!Transposed && problem_.epilogue.activates) activate(results, own.count);
      store(results, own, part * kPartTokens + lane() % 4 * 2);
    }
  }

 private:
  static constexpr int kPartTokens = smaller(Tokens, 32);
  static constexpr int kOwn = kPartTokens / 4;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  // Of this thread's results for the job's first token.
  struct Place {
    T* output;
    const T* residual;
    int count;
    bool in_pairs;
    T biases[2];
  };

  // If a lane's two outputs are 8 apart, it trades one with the next quad's lane.
  WS_DEVICE bool are_apart() const { return Transposed && weights_.bits == 4; }
  static WS_DEVICE void make_neighbours(float (&values)[kPartTokens / 2]) {
    const bool is_odd = own_quad() % 2 == 1;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float& first = values[i / 2 * 4 + i % 2];
      float& second = values[i / 2 * 4 + i % 2 + 2];
      const float traded = __shfl_xor_sync(0xffffffffU, is_odd ? first : second, 4);
      first = is_odd ? traded : first;
      second = is_odd ? second : traded;
    }
  }

  WS_DEVICE Place place() const { return Tokens <= kMostFewTokens ? kept_ : find_place(); }

  WS_DEVICE Place find_place() const {
    const bool gated = weights_.gated;
    const HalfTile first = weights_.half_of(job_.row, 0);
    const int odd = are_apart() ? own_quad() % 2 : 0;
    const int row = first.row - odd +
                    output_of<Transposed>(weights_, ptx::opaque(warp_),
                                          odd + is_reversed<Transposed>(weights_));
    const int count = smaller(weights_.widths[first.weight] - row, gated ? 1 : 2);
    const auto bias_of = [&](int weight, int next) {
      const auto* bias = static_cast<const T*>(weights_.rows[weight].bias);
      return !Transposed && bias != nullptr && next < count ? bias[row + next] : T();
    };
    const int column = weights_.output_starts[first.weight] + row;
    const int64_t offset = int64_t{job_.column} * weights_.output_pitch + column;
    const auto* residual = static_cast<const T*>(problem_.epilogue.residual);
    return {static_cast<T*>(problem_.epilogue.output) + offset,
            residual == nullptr ? nullptr : residual + offset,
            count,
            count == 2 && (weights_.output_pitch | column) % 2 == 0,
            {bias_of(first.weight, 0), bias_of(gated ? 1 : first.weight, gated ? 0 : 1)}};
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

  // `first` counts from the job's first token.
  WS_DEVICE void store(float (&results)[kOwn][2], const Place& own, int first) const {
    const int tokens = own.count > 0 ? problem_.n - job_.column - first : 0;
    const auto token_of = [](int i) { return i / 2 * 8 + i % 2; };
    const auto offset_of = [&](int i) {
      return int64_t{first + token_of(i)} * weights_.output_pitch;
    };
    if (own.residual != nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        const bool exists = token_of(i / 2) < tokens && i % 2 < own.count;
        results[i / 2][i % 2] += to_float(exists ? own.residual[offset_of(i / 2) + i % 2] : T());
      }
    }
    if (__builtin_expect(own.in_pairs, 1)) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (token_of(i) < tokens) store_pack(own.output + offset_of(i), narrow<T>(results[i]));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      if (token_of(i / 2) < tokens && i % 2 < own.count)
        own.output[offset_of(i / 2) + i % 2] = from_float<T>(results[i / 2][i % 2]);
    }
  }

  const matmul::Problem& problem_;
  const Weights& weights_;
  const Job& job_;
  int warp_;
  Place kept_;
};

}  // namespace warpsmith::quantized
