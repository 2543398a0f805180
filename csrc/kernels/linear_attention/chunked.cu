// The chunked kernels on mma, for Ampere and later. Each warp reads the whole right operand with
// ldmatrix, for only 16 rows, so shared memory bounds these products.
#include "device/ptx/mma.cuh"
#include "kernels/linear_attention/chunked.cuh"

namespace warpsmith::linear_attention {

struct WarpProducts {
  template <class T, bool Transposed, int Count, int Steps, int Width>
  static WS_DEVICE void start(float (&sums)[Count], const uint32_t (&left)[Steps][4],
                              const Tile<Width>& right, bool add) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = add ? sums[i] : 0.0F;
#pragma unroll
    for (int k = 0; k < Steps; ++k) step<T, Transposed>(sums, left[k], right, k);
  }

  template <class T, bool Transposed, int Count, int Width>
  static WS_DEVICE void start(float (&sums)[Count], const Tile<Width>& left, int first,
                              const Tile<Width>& right, bool add) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = add ? sums[i] : 0.0F;
#pragma unroll 2
    for (int k = 0; k < (Transposed ? kChunk : Width) / kBlock; ++k) {
      uint32_t words[4];
      left.read_rows(words, first / kBlock + k);
      step<T, Transposed>(sums, words, right, k);
    }
  }

  template <int Pending, class... Sums>
  static WS_DEVICE void finish(Sums&... /*sums*/) {}

  static WS_DEVICE void publish() { __syncthreads(); }

  template <bool Transposed, int Width>
  static WS_DEVICE void write(Tile<Width>& tile, int down, int across, const uint32_t (&words)[4]) {
    __syncwarp();  // other lanes have read these places
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = down * kBlock + lane_row(Transposed ? i / 2 : i % 2);
      auto* vector = tile.at(line, 2 * across + (Transposed ? i % 2 : i / 2));
      reinterpret_cast<uint32_t*>(vector)[lane() % kLanesInRow] =
          Transposed ? ptx::transposed_matrix(words[i]) : words[i];
    }
  }

 private:
  template <class T, bool Transposed, int Count, int Width>
  static WS_DEVICE void step(float (&sums)[Count], const uint32_t (&left)[4],
                             const Tile<Width>& right, int k) {
    // Selection keeps Turing away, so its code would only take time to compile.
    if constexpr (kCodeCapability < 80) return __trap();
#pragma unroll
    for (int n = 0; n < Count / 8; ++n) {
      uint32_t words[4];
      ptx::load_matrices<Transposed>(words, Transposed ? right.template quarters<false>(k, n)
                                                       : right.template quarters<true>(n, k));
      ptx::mma<T>(reinterpret_cast<float (&)[4]>(sums[8 * n]), left, words[0], words[1]);
      ptx::mma<T>(reinterpret_cast<float (&)[4]>(sums[8 * n + 4]), left, words[2], words[3]);
    }
  }
};

Status launch_chunked(const Plan& plan, Stream stream) {
  return launch_with<WarpProducts>(plan, stream);
}

}  // namespace warpsmith::linear_attention
