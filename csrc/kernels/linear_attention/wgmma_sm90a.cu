// The chunked kernels on Hopper's wgmma. The four warps share one reading of the right operand, and
// a product runs while they scale and round the last one's results, or start the next copies.
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/linear_attention/chunked.cuh"

namespace warpsmith::linear_attention {

struct WarpgroupProducts {
  template <class T, bool Transposed, int Count, int Steps, int Width>
  static WS_DEVICE void start(float (&sums)[Count], const uint32_t (&left)[Steps][4],
                              const Tile<Width>& right, bool add) {
    const TileDescriptor<Transposed> b(&right);
    open(sums, add);
#pragma unroll
    for (int k = 0; k < Steps; ++k)
      ptx::wgmma_from_registers<T, Transposed>(sums, left[k], b.at(0, k * kBlock), add || k > 0);
    ptx::wgmma_commit();
  }

  template <class T, bool Transposed, int Count, int Width>
  static WS_DEVICE void start(float (&sums)[Count], const Tile<Width>& left, int first,
                              const Tile<Width>& right, bool add) {
    const TileDescriptor<false> a(&afresh(left));
    const TileDescriptor<Transposed> b(&afresh(right));
    open(sums, add);
#pragma unroll
    for (int k = 0; k < (Transposed ? kChunk : Width); k += kBlock)
      ptx::wgmma<T, false, Transposed>(sums, a.at(0, first + k), b.at(0, k), add || k > 0);
    ptx::wgmma_commit();
  }

  template <int Pending, class... Sums>
  static WS_DEVICE void finish(Sums&... sums) {
    ptx::wgmma_wait<Pending>();
    (pin(sums), ...);
  }

  static WS_DEVICE void publish() {
    ptx::tma_fence_shared_writes();
    __syncthreads();
  }

  template <bool Transposed, int Width>
  static WS_DEVICE void write(Tile<Width>& tile, int down, int across, const uint32_t (&words)[4]) {
    const uint4* place = tile.template quarters<Transposed>(down, across);
    ptx::store_matrices<Transposed>(const_cast<uint4*>(place), words);
  }

 private:
  // ptxas takes sums without a value as live from the kernel's start, and then drops these zeros.
  template <int Count>
  static WS_DEVICE void open(float (&sums)[Count], bool add) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = add ? sums[i] : 0.0F;
    ptx::wgmma_fence();
  }

  // Keeps the arithmetic on these registers on its own side of a wait.
  template <int Count>
  static WS_DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = ptx::finished(sums[i]);
  }
};

Status launch_wgmma(const Plan& plan, Stream stream) {
  return launch_with<WarpgroupProducts>(plan, stream);
}

}  // namespace warpsmith::linear_attention
