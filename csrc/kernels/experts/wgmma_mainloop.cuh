// The Hopper kernel's main loop for groups. The products are those of a dense GEMM, and only the
// loads differ. Hopper's TMA cannot gather, so all four producer warps copy the rows of a with
// cp.async. Each also asks TMA for a box of b.
//
// A producer warp runs alone, at about six cycles an instruction, and a step lasts 1,024 cycles. So
// all that does not change within a job is worked out before its first step.
#pragma once

#include "kernels/experts/row_copier.cuh"
#include "kernels/experts/shapes.h"
#include "kernels/matmul/wgmma_mainloop.cuh"

namespace warpsmith::experts {

// A stage's tile, as TileDescriptor describes it.
template <class T, bool Transposed>
struct SwizzledTile {
  char* lines;

  WS_DEVICE T* at(unsigned row, unsigned k) const {
    const unsigned line = Transposed ? row / 64 * 64 + k : row;
    const unsigned vector = (Transposed ? row % 64 : k) / kVectorWidth<T>;
    return reinterpret_cast<T*>(lines + line * kSwizzledLineBytes +
                                swizzle(vector, line) * kVectorBytes);
  }
};

template <class T, class S, bool IsGradient>
class GroupedMainloop {
 public:
  using Shape = S;
  using Params = WgmmaParams;
  static constexpr int kProducerArrivals = 1 + kWarpgroupSize;
  static constexpr int kProducerRegisters = 56;

  template <class TileScheduler>
  static WS_DEVICE void produce(const Params& params, TileScheduler& jobs, Pipeline& pipeline,
                                char* ring, int warp) {
    const Problem& problem = params.problem;
    const bool gathers = IsGradient || problem.a.tokens != nullptr;
    const int first = warp * params.layout.b.rows;
    while (!jobs.empty()) {
      const GroupJob job = jobs.pop();
      RowCopier<T, S::kRows, kDepth, IsGradient, kWarpgroupSize, !IsGradient> rows(
          problem.a, job, IsGradient ? job.row : 0, IsGradient ? problem.m : problem.k);
      // Blocks that share their columns each load every other box for both.
      const bool has_box = first < S::kColumns && (!job.shares_columns || warp % 2 == jobs.rank());
      const int column = problem.column_of(job, first);
#pragma unroll 1
      for (int k = 0; k < job.steps * kDepth; k += kDepth, pipeline.advance()) {
        uint64_t* full = pipeline.acquire();
        char* stage = ring + pipeline.stage() * kStageBytes;
        const bool is_ragged = IsGradient && job.count - k < kDepth;
        if (is_ragged) copy_last_rows(problem, job, k, stage + kBytesOfA);
        if (ptx::is_elected()) {
          if (warp == kLastWarp)
            ptx::mbarrier_arrive_expecting(full,
                                           is_ragged ? 0 : kStageBytes - (gathers ? kBytesOfA : 0));
          if (has_box && !is_ragged)
            load_box(params, job, column, k, stage + kBytesOfA + first * kSwizzledLineBytes, full);
          // Past the last row TMA gives zeros, which the rows past the groups need.
          if (!gathers && warp == kLastWarp)
            ptx::tma_load(stage, params.a,
                          {k, job.batch < problem.groups ? job.first : problem.rows, 0, 0}, full);
          if (!gathers) ptx::mbarrier_arrive(full, kWarpSize);
        }
        if (!gathers) continue;
        const SwizzledTile<T, IsGradient> tile{stage};
        rows.copy(tile, 0, 0, 1);
        ptx::mbarrier_arrive_after_copies(full);
      }
    }
    ptx::wait_for_copies();
    if (warp == 0) pipeline.outlast_readers();
  }

  template <class Issued>
  static WS_DEVICE void multiply(const Params& params, const GroupJob& job,
                                 typename S::Accumulators& sums, Pipeline& pipeline,
                                 const char* ring, int warp, Issued all_issued) {
    const auto run = [&](auto transposed_b) {
      matmul::multiply_stages<T, S, IsGradient, decltype(transposed_b)::value>(
          sums, pipeline, ring, params.layout, S::group_row(warp), job.steps, all_issued);
    };
    if (!IsGradient && __all_sync(0xffffffffU, S::group_row(warp) >= job.count)) {
      // With no rows here, it leaves the tensor cores to the other warpgroup.
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, pipeline.advance()) {
        pipeline.wait_until_full();
        pipeline.release(pipeline.stage());
      }
    } else if (is_b_transposed(params)) {
      run(std::true_type());
    } else {
      run(std::false_type());
    }
  }

 private:
  static constexpr int kDepth = matmul::kWgmmaDepth;
  static constexpr int kLastWarp = 3;
  static constexpr int kBytesOfA = S::kRows * kSwizzledLineBytes;

  static WS_DEVICE bool is_b_transposed(const Params& params) {
    return IsGradient || params.problem.weight_strides[2] != 1;
  }

  // TMA would go on into the next group, where a NaN would outlast the zeros that it meets.
  static WS_DEVICE void copy_last_rows(const Problem& problem, GroupJob job, int k, char* tile) {
    const SortedRows rows{problem.b.data, problem.b.pitch};
    job.first += k;
    job.count -= k;
#pragma unroll 1
    for (int first = 0; first < S::kColumns; first += kBoxSide) {
      const SwizzledTile<T, true> box{tile + first * kSwizzledLineBytes};
      RowCopier<T, kBoxSide, kDepth, true, kWarpgroupSize>(rows, job, job.column + first, problem.n)
          .copy(box, 0, 0, 1);
    }
  }

  static WS_DEVICE void load_box(const Params& params, const GroupJob& job, int column, int k,
                                 char* box, uint64_t* full) {
    const ptx::Corner corner = IsGradient                ? ptx::Corner{column, job.first + k, 0, 0}
                               : is_b_transposed(params) ? ptx::Corner{column, k, job.batch, 0}
                                                         : ptx::Corner{k, column, job.batch, 0};
    job.shares_columns ? ptx::tma_multicast(box, params.b, corner, full, 0b11)
                       : ptx::tma_load(box, params.b, corner, full);
  }
};

}  // namespace warpsmith::experts
