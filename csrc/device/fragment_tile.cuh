// Block scope: a tile of a matrix in shared memory, from which warps load tensor-core fragments.
//
// The tile has `Rows` of M or N by `Depth` of K. Its lines run along K or, if it is transposed,
// along the rows. They are swizzled, so that ldmatrix meets no bank conflict. Padding would do that
// too, but cp.async is slower to lines that begin between two of shared memory's.
#pragma once

#include "core/swizzle.h"
#include "device/pack.cuh"
#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"

namespace warpsmith {

// It must begin at a multiple of 128 bytes.
template <class T, int Rows, int Depth, bool Transposed>
struct FragmentTile {
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kDepth = Depth;
  static constexpr bool kTransposed = Transposed;
  static constexpr int kPitch = Transposed ? Rows : Depth;

  alignas(kVectorBytes) T elements[Rows * Depth];

  WS_DEVICE T* at(unsigned row, unsigned k) {
    const unsigned line = Transposed ? k : row;
    return elements + line * kPitch + ((Transposed ? row : k) ^ key_of(line) * N);
  }
  WS_DEVICE const T* at(unsigned row, unsigned k) const {
    return const_cast<FragmentTile*>(this)->at(row, k);
  }

  // 16 rows by 32 bytes of K, as four words a lane. They are one `a` of ptx::mma or, if `Right`,
  // the `b` of two. Those differ in the order of the four quarters, since each operand must lie in
  // adjacent registers. The fragment begins at `first_row + row`, where `row` is a constant that
  // has no bit in common with `first_row`.
  template <bool Right = false>
  WS_DEVICE void load(uint32_t (&words)[4], int first_row, int row, int k) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto row_of = [](int quarter) { return (Right ? quarter / 2 : quarter % 2) * 8; };
    const auto k_of = [](int quarter) { return (Right ? quarter % 2 : quarter / 2) * N; };
    if constexpr (!Transposed) {
      const T* own = at(first_row + row_of(lane / 8) + lane % 8, k_of(lane / 8));
      ptx::load_matrices<false>(words, moved(own, row, k));
    } else if constexpr (sizeof(T) == 2) {
      const T* own = at(first_row + row_of(lane / 8), k_of(lane / 8) + lane % 8);
      ptx::load_matrices<true>(words, moved(own, k, row));
    } else {
      // ldmatrix can transpose only 16-bit elements.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* own = at(first_row + lane / 4, k_of(i) + lane % 4);
        words[i] = __float_as_uint(*moved(own, k, row + row_of(i)));
      }
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& word : words) word = ptx::round_to_tf32(word);
    }
  }

 private:
  static constexpr int N = kVectorWidth<T>;
  static constexpr int kSwizzled = smaller(kPitch, kBankGroups* N);

  // Lines of 64 bytes lie two to a row of the banks. Of longer lines, four neighbours must differ
  // in their upper bits, for the loads of TF32 that are no ldmatrix.
  static WS_DEVICE unsigned key_of(unsigned line) {
    return kPitch == 4 * N ? line / 2 % 4 : line % 4 * 2 + line / 4 % 2;
  }

  // By a multiple of 8 lines, and along the line. The swizzle is applied to the address itself, so
  // that a loop needs one register for all its addresses.
  static WS_DEVICE const T* moved(const T* own, int lines, int along) {
    const uint32_t address = ptx::shared_address(own) ^ along % kSwizzled * sizeof(T);
    return static_cast<const T*>(__cvta_shared_to_generic(address)) +
           (lines * kPitch + along / kSwizzled * kSwizzled);
  }
};

}  // namespace warpsmith
