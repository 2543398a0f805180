// Block scope: a tile of a matrix, copied to shared memory by cp.async.
//
// The tile has `Rows` of M or N by `Depth` of K. Its lines run along K or, if it is transposed,
// along the rows, and are padded so that eight of them start in different banks.
#pragma once

#include "device/pack.cuh"
#include "device/ptx/async_copy.cuh"

namespace warpsmith {

template <class T, int Rows, int Depth, bool Transposed, int Padding>
struct PaddedTile {
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kDepth = Depth;
  static constexpr bool kTransposed = Transposed;
  static constexpr int kPitch = (Transposed ? Rows : Depth) + Padding;

  alignas(kVectorBytes) T elements[(Transposed ? Depth : Rows) * kPitch];

  WS_DEVICE T* at(int row, int k) {
    return elements + (Transposed ? k * kPitch + row : row * kPitch + k);
  }
  WS_DEVICE const T* at(int row, int k) const { return const_cast<PaddedTile*>(this)->at(row, k); }
};

// One thread's share in copying `Rows` rows of a matrix, `Depth` of K at a time. The matrix's lines
// are whole, aligned vectors. Whatever lies outside it arrives as zeros.
template <class T, int Rows, int Depth, bool Transposed, int Threads>
class TileCopier {
 public:
  // `corner` has `rows` rows and `depth` of K from it on. Lines are `pitch` apart.
  WS_DEVICE TileCopier(const T* corner, int64_t pitch, int rows, int depth)
      : source_(corner + line() * pitch + along()),
        pitch_(pitch),
        lines_left_((Transposed ? depth : rows) - line()),
        left_in_line_((Transposed ? rows : depth) - along()) {}

  // Starts copying the next `Depth` to `tile`, from its row `first_row` on. A caller may spread a
  // copy over `parts` calls.
  template <class Tile>
  WS_DEVICE void copy(Tile& tile, int first_row, int part, int parts) {
#pragma unroll
    for (int i = 0; i < kLines; i += kLinesAtOnce) {
      if (i * parts / kLines != part) continue;
      // A swizzle repeats after 8 lines.
      const int own = line() + i % 8;
      T* target =
          Transposed ? tile.at(first_row + along(), own) : tile.at(first_row + own, along());
      ptx::copy_async_zero_filled(target + i / 8 * 8 * Tile::kPitch, source_ + i * pitch_,
                                  i < lines_left_ && left_in_line_ > 0 ? kVectorBytes : 0);
    }
    if (part + 1 < parts) return;
    source_ += Transposed ? Depth * pitch_ : Depth;
    (Transposed ? lines_left_ : left_in_line_) -= Depth;
  }

 private:
  static constexpr int N = kVectorWidth<T>;
  static constexpr int kLines = Transposed ? Depth : Rows;
  static constexpr int kVectorsInLine = (Transposed ? Rows : Depth) / N;
  static constexpr int kLinesAtOnce = Threads / kVectorsInLine;
  static_assert(kLines % kLinesAtOnce == 0);

  static WS_DEVICE int line() { return threadIdx.x / kVectorsInLine; }
  static WS_DEVICE int along() { return threadIdx.x % kVectorsInLine * N; }

  const T* source_;
  int64_t pitch_;
  int lines_left_;
  int left_in_line_;
};

// As TileCopier, from a float32 matrix whose K is contiguous to a transposed tile. It moves single
// elements, and a warp takes 4 rows by 8 of K.
template <int Rows, int Depth, int Threads>
class TurningCopier {
 public:
  WS_DEVICE TurningCopier(const float* corner, int64_t pitch, int rows, int depth)
      : source_(corner + row() * pitch + along()),
        pitch_(pitch),
        rows_left_(rows - row()),
        depth_left_(depth - along()) {}

  template <class Tile>
  WS_DEVICE void copy(Tile& tile, int first_row, int part, int parts) {
    float* target = tile.at(first_row + row(), along());
#pragma unroll
    for (int i = 0; i < Rows; i += Threads / 8) {
      if (i * parts / Rows != part) continue;
#pragma unroll
      for (int k = 0; k < Depth; k += 8) {
        ptx::copy_async_or_zero(target + k * Tile::kPitch + i, source_ + i * pitch_ + k,
                                i < rows_left_ && k < depth_left_);
      }
    }
    if (part + 1 < parts) return;
    source_ += Depth;
    depth_left_ -= Depth;
  }

 private:
  static WS_DEVICE int row() { return threadIdx.x / 8; }
  static WS_DEVICE int along() { return threadIdx.x % 8; }

  const float* source_;
  int64_t pitch_;
  int rows_left_;
  int depth_left_;
};

}  // namespace warpsmith
