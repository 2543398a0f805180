// The epilogue of a product whose operands were swapped, and whose sums are the output transposed.
//
// wgmma's M comes in steps of 64 and its N in steps of 8. Swapped, an awkward number of rows such
// as 788 gets the fine steps. stmatrix turns the sums back, and a warpgroup's 64 rows become one
// 128-byte line of the output for each of its columns.
#pragma once

#include "kernels/matmul/wgmma_epilogue.cuh"

namespace warpsmith::matmul {

// It adds a bias and no more: a product with a longer epilogue is never swapped.
template <class T, class S>
class SwappedEpilogue {
 public:
  // The warpgroup's rows begin `tile_row` into the job's tile.
  WS_DEVICE SwappedEpilogue(const Problem& problem, const SharedLayout& layout, const Job& job,
                            int tile_row, int warp)
      : layout_(layout), job_(job), top_(job.row + tile_row), warp_(warp) {
    const T* bias = static_cast<const T*>(problem.epilogue.bias);
    if (!layout.swapped || bias == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2 * S::kBlocks; ++i) {
      const int row = top_ + i / 2 * kWgmmaRows + warp % 4 * kWarpRows + i % 2 * 8 + lane() / 4;
      bias_[i / 2][i % 2] = bias[smaller(row, problem.m - 1)];
    }
  }

  // `staging` is that of all four warps.
  WS_DEVICE void finish(typename S::Accumulators& sums, char* staging,
                        const TensorMap& output) const {
    int slot = 0;
#pragma unroll
    for (int box = 0; box < S::kBlocks * kBoxesAcross; ++box) {
      const int block = box / kBoxesAcross;
      const int column = box % kBoxesAcross * S::kStoreColumns;
      if (slot == 0) {
        wait_for_staging();
        meet();
      }
#pragma unroll
      for (int line = 0; line < S::kStoreColumns; line += 16)
        stage(staging + slot, line, sums[block] + (column + line) / 2, bias_[block]);
      ptx::tma_fence_shared_writes();
      meet();
      if (warp_ % 4 == box % 4 && ptx::is_elected()) {
        ptx::tma_store(output, {top_ + block * kWgmmaRows, job_.column + column, job_.batch, 0},
                       staging + slot);
      }
      slot = slot + kBoxBytes >= 4 * layout_.staging_bytes ? 0 : slot + kBoxBytes;
    }
  }

 private:
  static constexpr int kBoxesAcross = S::kColumns / S::kStoreColumns;
  static constexpr int kBoxBytes = 4 * S::kStoreBytes;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  // Barriers 1 and 2 are those at which alternating groups hand over.
  WS_DEVICE void meet() const {
    ptx::barrier_wait(S::kGroups == 1 ? 3 : 3 + warp_ / 4, kWarpgroupSize);
  }

  // The warp's 16 rows by 16 columns become 32 bytes in each of 16 lines.
  WS_DEVICE void stage(char* box, int first_line, const float* sums, const T (&bias)[2]) const {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = ptx::finished(sums[i]) + to_float(bias[i / 2 % 2]);
    const int line = first_line + lane() / 16 * 8 + lane() % 8;
    const int offset = line * kSwizzledLineBytes + (warp_ % 4 * 2 + lane() / 8 % 2) * kVectorBytes;
    ptx::store_matrices<true>(box + swizzle_bytes(offset, kSwizzledLineBytes),
                              narrow<T>(values).words);
  }

  const SharedLayout& layout_;
  const Job& job_;
  int top_;
  int warp_;
  T bias_[S::kBlocks][2] = {};
};

// The kernel's Epilogue, for results that leave by TMA: transposed if the plan swapped the
// operands.
template <class T, class S>
class StagedEpilogue {
 public:
  using Params = WgmmaParams<TensorMaps>;

  static WS_DEVICE void prepare(const Params& params) {
    if (!params.layout.ragged && threadIdx.x == 0) ptx::tma_prefetch_map(params.operands.output);
  }
  static WS_DEVICE void drain() { wait_for_staging(); }

  // `staging` is this warp's part of `stagings`.
  WS_DEVICE StagedEpilogue(const Params& params, const Job& job, char* stagings, char* staging,
                           int warp)
      : params_(params),
        job_(job),
        stagings_(stagings),
        warp_(warp),
        plain_(params.problem, params.operands, params.layout, staging, job, warp_row()),
        swapped_(params.problem, params.layout, job, S::group_row(warp), warp) {}

  WS_DEVICE bool is_outside() const {
    const int first_row = job_.row + (is_swapped() ? S::group_row(warp_) : warp_row());
    return first_row >= params_.problem.m || job_.column >= params_.problem.n;
  }

  WS_DEVICE void finish(typename S::Accumulators& sums) {
    if (!is_swapped()) return plain_.finish(sums);
    swapped_.finish(sums, stagings_ + warp_ / 4 * 4 * params_.layout.staging_bytes,
                    params_.operands.output);
  }

 private:
  WS_DEVICE bool is_swapped() const { return S::kCanSwap && params_.layout.swapped; }
  WS_DEVICE int warp_row() const { return S::group_row(warp_) + warp_ % 4 * kWarpRows; }

  const Params& params_;
  const Job& job_;
  char* stagings_;
  int warp_;
  WarpEpilogue<T, S> plain_;
  SwappedEpilogue<T, S> swapped_;
};

}  // namespace warpsmith::matmul
