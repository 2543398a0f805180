// What Hopper's kernels share: tiles on their way in and out, and the producer's word to the
// consumers.
#pragma once

#include "device/pipeline.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/matrix_move.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.cuh"
#include "kernels/attention/dropout.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

// It comes with each stage, so consumers need know nothing of masks' summaries or of the schedule.
struct Step {
  static constexpr uint32_t kAltered = 1;
  static constexpr uint32_t kOpensJob = 2;
  static constexpr uint32_t kStop = 4;
  uint32_t word;

  static WS_DEVICE Step of(Tile tile, uint32_t flags = 0) {
    return {static_cast<uint32_t>(tile.column) << 3 | (tile.altered ? kAltered : 0) | flags};
  }
  // The shuffle shows the compiler that a warp's lanes agree.
  WS_DEVICE Step read() const { return {__shfl_sync(kEveryLane, lane() == 0 ? word : 0, 0)}; }
  WS_DEVICE bool has(uint32_t flag) const { return (word & flag) != 0; }
  WS_DEVICE Tile tile() const { return {static_cast<int>(word >> 3), has(kAltered)}; }
};

// In the backward pass, soft caps and a mask's gradient need kAny too.
inline Scores scores_of(const GradientProblem& problem) {
  if (problem.cap > 0 || problem.of_mask.data != nullptr || problem.dropout.is_on())
    return Scores::kAny;
  return problem.mask.data != nullptr ? Scores::kMasked : Scores::kPlain;
}

// For a stage that the lanes read themselves, and not through wgmma: each says that it has done.
WS_DEVICE void release_by_lanes(PipelineBarriers& barriers, int stage) {
  ptx::mbarrier_arrive(&barriers.empty[stage]);
}

WS_DEVICE void release_by_warp(PipelineBarriers& barriers, int stage) {
  if (lane() == 0) ptx::mbarrier_arrive(&barriers.empty[stage]);
}

// Of a row of a sequence, in the maps that launch.cpp describes.
template <bool OfKeys>
WS_DEVICE ptx::Corner corner_of(const Problem& problem, const Job& job, int head, int row) {
  const Span span = OfKeys ? job.keys : job.queries;
  if (!problem.is_packed()) return {0, row, head, job.sample};
  return {0, kWrap - span.length + row, head, span.start + span.length};
}

// `Lines` tokens of 16-bit elements, as swizzled panels of 64 columns.
template <int Lines, int Width>
struct alignas(1024) Panels {
  static constexpr int kCount = (Width + kPanelWidth - 1) / kPanelWidth;
  char bytes[kCount][Lines * kSwizzledLineBytes];

  // For a product over the columns or, if transposed, over the tokens.
  template <bool Transposed>
  WS_DEVICE TileDescriptor<Transposed, Lines> operand() const {
    return TileDescriptor<Transposed, Lines>(bytes);
  }

  WS_DEVICE void load(const TensorMap& map, ptx::Corner at, uint64_t* barrier) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::tma_load(bytes[i], map, {at.x + i * kPanelWidth, at.y, at.z, at.w}, kWrap, barrier);
  }

  // This lane's address for ldmatrix or stmatrix, in 16 lines by the `block`th 16 columns.
  WS_DEVICE char* matrices(int line, int block) {
    const int vector = swizzle(2 * block % kBankGroups + lane() / 16, lane());
    return bytes[block / 4] + (line + lane() % 16) * kSwizzledLineBytes + vector * kVectorBytes;
  }

  // A warp writes its 16 lines, for the tensor cores or for store().
  WS_DEVICE void write(int line, const uint32_t (&words)[Width / 16][4]) {
#pragma unroll
    for (int i = 0; i < Width / 16; ++i) ptx::store_matrices(matrices(line, i), words[i]);
    ptx::tma_fence_shared_writes();
  }

  // A warp sends its results out through its 16 lines, which are free again after await_stores().
  template <class T>
  WS_DEVICE void store(int line, const float (&results)[Width / 2], const TensorMap& map,
                       ptx::Corner at) {
    uint32_t words[Width / 16][4];
    round_to_operands<T>(results, words);
    write(line, words);
    __syncwarp();
    if (!ptx::is_elected()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::tma_store(map, {i * kPanelWidth, at.y, at.z, at.w}, kWrap,
                     bytes[i] + line * kSwizzledLineBytes);
  }
};

WS_DEVICE void await_stores() {
  if (ptx::is_elected()) ptx::tma_wait_for_sources();
  __syncwarp();
}

// scores = rows columnsᵀ, for a warpgroup's 64 rows from `row` on.
template <class T, int Count, int Rows, int Width>
WS_DEVICE void start_scores(float (&scores)[Count], const Panels<Rows, Width>& rows, int row,
                            const Panels<2 * Count, Width>& columns) {
  const auto a = rows.template operand<false>();
  const auto b = columns.template operand<false>();
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < Width; k += 16)
    ptx::wgmma<T, false, false>(scores, a.at(row, k), b.at(0, k), k > 0);
  ptx::wgmma_commit();
}

// sums = weights values, plus sums if `add`.
template <class T, int Steps, int Width>
WS_DEVICE void start_sums(float (&sums)[Width / 2], const uint32_t (&weights)[Steps][4],
                          const Panels<16 * Steps, Width>& values, bool add) {
  const auto b = values.template operand<true>();
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < Steps; ++k)
    ptx::wgmma_from_registers<T>(sums, weights[k], b.at(0, 16 * k), add || k > 0);
  ptx::wgmma_commit();
}

// Keeps the arithmetic on these registers on its own side of a wait.
template <int Count>
WS_DEVICE void pin(float (&fragment)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fragment[i] = ptx::finished(fragment[i]);
}

}  // namespace warpsmith::attention
