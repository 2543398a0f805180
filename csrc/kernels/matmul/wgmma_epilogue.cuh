// The Hopper kernel's side of the epilogue: where a warp's sums belong, and how they get there.
//
// A warp writes its 16 rows to shared memory of its own, and TMA takes them from there while the
// next tile is multiplied. No warp waits for another.
#pragma once

#include "device/ptx/matrix_move.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "device/ptx/wgmma.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/wgmma_ragged.cuh"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {

WS_DEVICE void wait_for_staging() {
  ptx::tma_wait_for_sources();
  __syncwarp();
}

// The epilogue takes one box at a time, in a rolled loop: 16 rows by 16, 32 or 64 columns. It only
// reads the products' registers, which lets ptxas leave them where they are.
template <class T, class S>
class WarpEpilogue {
 public:
  using Box = float[S::kStoreColumns / 2];

  // The warp's rows begin `tile_row` into the job's tile. This starts the loads that the epilogue
  // would otherwise wait for.
  WS_DEVICE WarpEpilogue(const Problem& problem, const TensorMaps& maps, const SharedLayout& layout,
                         char* staging, const Job& job, int tile_row)
      : problem_(problem),
        maps_(maps),
        layout_(layout),
        staging_(staging),
        job_(job),
        top_(job.row + tile_row) {
    if (S::kCanSwap && layout.swapped) return;
    if (const T* bias = static_cast<const T*>(problem.epilogue.bias)) {
#pragma unroll
      for (int i = 0; i < 2 * kBiasPairs; ++i) {
        bias_[i / 2][i % 2] =
            bias[smaller(job.column + i / 2 * 64 + 2 * lane() + i % 2, problem.n - 1)];
      }
    }
    if (const T* residual = static_cast<const T*>(problem.epilogue.residual)) {
      for (int row = lane() / 2; row < S::kGroupRows && top_ + row < problem.m; row += kWgmmaRows) {
        for (int column = lane() % 2 * 64; column < columns(); column += 128) {
          ptx::prefetch_to_l2(residual + offset_of(top_ + row) + column);
        }
      }
    }
  }

  WS_DEVICE void finish(typename S::Accumulators& sums) {
    const Epilogue& epilogue = problem_.epilogue;
    if (!epilogue.activates && epilogue.residual == nullptr && epilogue.kept == nullptr) {
      if (!layout_.ragged)
        return finish_plainly(sums, [&](Box& box) { store_box(box, maps_.output, false); });
      if (S::kHasSpareRegisters) return finish_plainly(sums, [&](Box& box) { store_ragged(box); });
    }
#pragma unroll 1
    for (int index = epilogue.kept != nullptr ? 0 : kBoxes; index < 2 * kBoxes; ++index) {
      const int box = index % kBoxes;
      take(box, index < kBoxes ? Target::kKept : Target::kOutput);
      if (is_up() && target_ == Target::kOutput) continue;
      Box values;
      ptx::read_part(sums, box, values);
      run_epilogue<T>(epilogue, target_, *this, values, [&](Box& ups) {
        if constexpr (S::kCanGate) ptx::read_part(sums, box + kBoxesAcross / 2, ups);
      });
    }
  }

  // The lanes hold the tile's bias between them, a pair in every 64 columns.
  WS_DEVICE void add_bias(Box& sums) const {
    Pack<T, 2> own = Pack<T, 2>::of(bias_[0]);
#pragma unroll
    for (int i = 1; i < kBiasPairs; ++i) own = column_ >= 64 * i ? Pack<T, 2>::of(bias_[i]) : own;
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const Pack<T, 2> pair{
          __shfl_sync(0xffffffffU, own.words[0], (column_ >> 1) + 4 * i + lane() % 4)};
      add(sums, 4 * i, pair);
      add(sums, 4 * i + 2, pair);
    }
  }

  WS_DEVICE void add_residual(Box& sums) const {
    Pack<T, 2> pairs[2][kEights];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const T* from = static_cast<const T*>(problem_.epilogue.residual) +
                      offset_of(own_row(lower)) + own_column();
      const int left = own_row(lower) < problem_.m ? columns() - own_column() : 0;
      const auto element = [&](int i) { return i < left ? from[i] : T(); };
      if (layout_.ragged) {
#pragma unroll
        for (int i = 0; i < kEights; ++i)
          pairs[lower][i] = Pack<T, 2>::of({element(8 * i), element(8 * i + 1)});
      } else {
#pragma unroll
        for (int i = 0; i < kEights; ++i)
          pairs[lower][i] = 8 * i < left ? load_pack<2>(from + 8 * i) : Pack<T, 2>{};
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) add(sums, 2 * i, pairs[i % 2][i / 2]);
  }

  WS_DEVICE void store(const Box& sums) {
    if (layout_.ragged) return store_ragged(sums);
    store_box(sums, target_ == Target::kKept ? maps_.kept : maps_.output, is_up());
  }

 private:
  static constexpr int kEights = S::kStoreColumns / 8;
  static constexpr int kBoxesAcross = S::kColumns / S::kStoreColumns;
  static constexpr int kBoxes = S::kBlocks * kBoxesAcross;
  static constexpr int kBiasPairs = (S::kColumns + 63) / 64;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  // The commonest epilogues as straight code. Short products feel each jump to cold instructions,
  // and ragged rows each address that is worked out again.
  template <class Store>
  WS_DEVICE void finish_plainly(typename S::Accumulators& sums, Store store) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      take(box, Target::kOutput);
      Box values;
      ptx::read_part(sums, box, values);
      if (problem_.epilogue.bias != nullptr) add_bias(values);
      store(values);
    }
  }

  static WS_DEVICE void add(Box& sums, int first, const Pack<T, 2>& pair) {
    float values[2];
    widen(pair, values);
    sums[first] += values[0];
    sums[first + 1] += values[1];
  }

  WS_DEVICE bool is_up() const {
    return S::kCanGate && problem_.epilogue.gated && column_ >= S::kColumns / 2;
  }
  // A thread has two rows of the box, and a pair of sums in each eight of their columns.
  WS_DEVICE int own_row(int lower) const { return row_ + 8 * lower + lane() / 4; }
  WS_DEVICE int own_column() const { return column_ + lane() % 4 * 2; }
  WS_DEVICE int columns() const { return smaller(problem_.n - job_.column, S::kColumns); }
  // Of the tile's first column in a row of the output.
  WS_DEVICE int64_t offset_of(int row) const {
    return (int64_t{job_.batch} * problem_.m + row) * problem_.n + job_.column;
  }

  WS_DEVICE void take(int box, Target target) {
    target_ = target;
    row_ = top_ + box / kBoxesAcross * kWgmmaRows;
    column_ = box % kBoxesAcross * S::kStoreColumns;
  }

  WS_DEVICE void store_box(const Box& sums, const TensorMap& map, bool is_up) {
    constexpr int kRowBytes = S::kStoreColumns * sizeof(T);
    if (slot_ == 0) wait_for_staging();
#pragma unroll
    for (int i = 0; i < kEights / 2; ++i) {
      const float* s = sums + 8 * i;
      const auto rounded = narrow<T>({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]});
      const int offset = lane() % 16 * kRowBytes + (2 * i + lane() / 16) * kVectorBytes;
      ptx::store_matrices(staging_ + slot_ + swizzle_bytes(offset, kRowBytes), rounded.words);
    }
    ptx::tma_fence_shared_writes();
    __syncwarp();
    const int column = job_.column + column_ - (is_up ? S::kColumns / 2 : 0);
    if (ptx::is_elected()) {
      ptx::tma_store(map, {column, row_, job_.batch, is_up}, staging_ + slot_);
    }
    slot_ = slot_ + S::kStoreBytes >= layout_.staging_bytes ? 0 : slot_ + S::kStoreBytes;
  }

  WS_DEVICE void store_ragged(const Box& sums) const {
    T* results = static_cast<T*>(target_ == Target::kKept ? problem_.epilogue.kept
                                                          : problem_.epilogue.output);
    const RaggedRows<T, S::kRaggedPitch> rows(staging_, results + offset_of(row_), problem_.n);
    if (column_ == 0) wait_for_staging();
    rows.stage(sums, column_);
    if (column_ + S::kStoreColumns == S::kColumns) rows.store(problem_.m - row_, columns());
  }

  const Problem& problem_;
  const TensorMaps& maps_;
  const SharedLayout& layout_;
  char* staging_;
  const Job& job_;
  int top_;
  T bias_[kBiasPairs][2];
  // The box in hand: its first row in the output, its first column in the tile, and its place in
  // the staging memory.
  Target target_;
  int row_;
  int column_;
  int slot_ = 0;
};

}  // namespace warpsmith::matmul
