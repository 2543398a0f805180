// A chunk's tiles in shared memory, and the arithmetic on a warp's 16 rows of a product.
#pragma once

#include "core/swizzle.h"
#include "device/fragment.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/matrix_move.cuh"
#include "device/reducers.cuh"
#include "kernels/linear_attention/lines.cuh"
#include "kernels/linear_attention/problem.h"

namespace warpsmith::linear_attention {

inline constexpr int kBlock = 16;  // the side of a left operand
inline constexpr int kInVector = kVectorBytes / 2;

WS_DEVICE int chunk_warp() {
  return threadIdx.x / kWarpSize;
}

// Of the product's 64, in this lane's half 0 or 1.
WS_DEVICE int own_row(int half) {
  return chunk_warp() * kBlock + lane_row(half);
}

// The block's dynamic shared memory. A swizzled tile must begin at a multiple of 1024 bytes.
template <class T>
WS_DEVICE T& tiles_in_shared() {
  extern __shared__ __align__(1024) char tile_memory[];
  return *reinterpret_cast<T*>(tile_memory);
}

// The same object in shared memory, but ptxas cannot tell. It would otherwise keep what it has read
// or worked out for one product until a later one, and spill.
template <class T>
WS_DEVICE const T& afresh(const T& object) {
  const uint32_t address = lane() == 0 ? ptx::shared_address(&object) : 0;
  return *static_cast<const T*>(__cvta_shared_to_generic(__shfl_sync(kEveryLane, address, 0)));
}

// Which blocks of a square are not zeros. The others are never stored or read.
enum class Shape : uint8_t { kFull, kLower, kUpper };

WS_DEVICE bool is_stored(Shape shape, int down, int across) {
  return shape == Shape::kFull || (shape == Shape::kLower ? across <= down : across >= down);
}

// 64 lines of 16-bit elements, as swizzled panels of 64 columns. ldmatrix and wgmma both read that
// with no bank conflict.
template <int Width>
struct alignas(1024) Tile {
  static constexpr int kVectors = Width / kInVector;  // in a line
  static constexpr int kLinesAtOnce = kChunkThreads / kVectors;
  static constexpr int kPanels = kVectors / kBankGroups;
  uint4 vectors[kPanels][kChunk][kBankGroups];

  WS_DEVICE uint4* at(unsigned line, unsigned vector) {
    return &vectors[vector / kBankGroups][line][swizzle(vector % kBankGroups, line)];
  }
  WS_DEVICE const uint4* at(unsigned line, unsigned vector) const {
    return const_cast<Tile*>(this)->at(line, vector);
  }

  // This lane's address for ldmatrix, in a block whose quarters are taken downwards or across.
  template <bool Across>
  WS_DEVICE const uint4* quarters(int down, int across) const {
    const unsigned quarter = lane() / 8;
    const unsigned line = (Across ? quarter / 2 : quarter % 2) * 8 + lane() % 8;
    return at(line, 2 * across + (Across ? quarter % 2 : quarter / 2)) +
           down * kBlock * kBankGroups;
  }

  // The warp's rows of a block of columns, laid out as a left operand and as a product's sums are.
  WS_DEVICE void read_rows(uint32_t (&words)[4], int across) const {
    ptx::load_matrices<false>(words, quarters<false>(chunk_warp(), across));
  }

  // The same for the transposed tile.
  WS_DEVICE void read_columns(uint32_t (&words)[4], int down) const {
    ptx::load_matrices<true>(words, quarters<true>(down, chunk_warp()));
  }

  // Calls visit(its place here, line, column) for each vector in this thread's share.
  template <class Visit>
  WS_DEVICE void each_vector(Visit visit) {
    const int line = threadIdx.x / kVectors;
    const int vector = threadIdx.x % kVectors;
#pragma unroll
    for (int i = 0; i < kChunk; i += kLinesAtOnce)
      visit(at(line, vector) + i * kBankGroups, line + i, vector * kInVector);
  }

  // That share of a matrix in global memory.
  template <class T>
  static WS_DEVICE Lines<T> share_of(T* corner, int64_t pitch) {
    return {corner + threadIdx.x / kVectors * pitch + threadIdx.x % kVectors * kInVector,
            kLinesAtOnce * pitch};
  }

  // What lies past `lines` or `width` arrives as zeros.
  template <class T>
  WS_DEVICE void load(const T* corner, int64_t pitch, int lines, int width) {
    Lines<const T> source = share_of(corner, pitch);
    each_vector([&](uint4* place, int line, int column) {
      const bool exists = line < (column < width ? lines : 0);
      ptx::copy_async_zero_filled(place, source.next(), exists ? kVectorBytes : 0);
    });
  }

  // From blocks of 16 x 16, each of four 8 x 8 matrices, which is how store_blocks() leaves them.
  template <Shape Which = Shape::kFull>
  WS_DEVICE void load_blocks(const uint16_t* blocks, bool exists = true) {
    // The four warps take the blocks that lie side by side in a panel.
    const uint4* source = reinterpret_cast<const uint4*>(blocks) + threadIdx.x;
    auto* own = const_cast<uint4*>(quarters<false>(0, chunk_warp() % 4));
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int down = i / kPanels;
      const bool is_read = exists && is_stored(Which, down, chunk_warp());
      ptx::copy_async_zero_filled(own + (i % kPanels * kChunk + down * kBlock) * kBankGroups,
                                  source + i * kChunkThreads, is_read ? kVectorBytes : 0);
    }
  }
};

// A warp's rows, straight from its registers: each store is one line of the cache.
template <Shape Which = Shape::kFull, int Across>
WS_DEVICE void store_blocks(uint16_t* blocks, const uint32_t (&words)[Across][4]) {
  auto* own = reinterpret_cast<uint32_t*>(blocks) + chunk_warp() * Across * 4 * kWarpSize + lane();
#pragma unroll
  for (int i = 0; i < 4 * Across; ++i) {
    if (is_stored(Which, chunk_warp(), i / 4)) own[i * kWarpSize] = words[i / 4][i % 4];
  }
}

template <class F>
WS_DEVICE void load_factors(F& factors, const F& source) {
  static_assert(sizeof(F) <= kChunkThreads * kVectorBytes);
  if (threadIdx.x >= sizeof(F) / kVectorBytes) return;
  ptx::copy_async(reinterpret_cast<uint4*>(&factors) + threadIdx.x,
                  reinterpret_cast<const uint4*>(&source) + threadIdx.x);
}

// The entry of a vector in shared memory for element i's column. Neighbours share one load.
WS_DEVICE float of_column(const float* vector, int i) {
  const float2 pair = *reinterpret_cast<const float2*>(vector + i / 4 * 8 + lane_column());
  return i % 2 == 0 ? pair.x : pair.y;
}

template <int Count>
WS_DEVICE void scale_columns(float (&fragment)[Count], const float* factors) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fragment[i] *= of_column(factors, i);
}

template <class T>
WS_DEVICE void widen_block(const uint32_t (&words)[4], float (&values)[8]) {
  widen(Pack<T>{{words[0], words[1], words[2], words[3]}}, values);
}

WS_DEVICE float sum_of_earlier_lanes(float x) {
  const float before = __shfl_up_sync(kEveryLane, warp_running_total(x), 1);
  return lane() > 0 ? before : 0.0F;
}

// How far element i of a square lies to the right of the diagonal.
class Diagonal {
 public:
  WS_DEVICE int operator()(int i) const { return column_of(i) - 8 * half_of(i) - own_; }

 private:
  int own_ = ptx::opaque(own_row(0) - lane_column());
};

// For element i of a square: how much of the earlier token is left at the later. The exponent is
// never positive, so strong decay cannot overflow.
WS_DEVICE float decay_at(const Factors& factors, int i, bool row_is_later) {
  const float change = factors.log_decay[own_row(half_of(i))] - of_column(factors.log_decay, i);
  return ptx::exp2_approx(row_is_later ? change : -change);
}

// One chunk of one value head.
struct ChunkJob {
  Span span;  // the chunk's own tokens; there may be none
  int head;
  int64_t index;  // of its record

  static WS_DEVICE ChunkJob of(const Problem& problem, unsigned index) {
    const Piece piece = problem.sequences.piece(index / problem.heads, kChunk);
    Span span = problem.sequences.span(piece.sequence);
    span.first += piece.number * kChunk;
    span.length = piece.number < 0 ? 0 : smaller(span.length - piece.number * kChunk, kChunk);
    return {span, static_cast<int>(index % problem.heads), index};
  }

  // `width` is that of a head, and `first` the tile's first column.
  template <class T, int Width>
  WS_DEVICE void load(Tile<Width>& tile, const Heads& tensor, int of_head, int width,
                      int first = 0) const {
    tile.load(tensor.at<T>(span, 0, of_head) + first, tensor.token, span.length, width - first);
  }
};

}  // namespace warpsmith::linear_attention
