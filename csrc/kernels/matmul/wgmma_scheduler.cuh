// The Hopper kernel's tile scheduler for dense products: whole tiles in turn, and then the last
// ones split along K (core/schedule.h).
#pragma once

#include "kernels/matmul/wgmma_fixup.cuh"
#include "kernels/matmul/wgmma_pair.cuh"

namespace warpsmith::matmul {

template <class S>
class StreamKScheduler {
 public:
  // Every thread calls it, before the cluster's first barrier.
  template <class Params>
  static WS_DEVICE void prepare(const Params& params, uint64_t* inboxes) {
    if (S::kCanPair && params.schedule.paired && threadIdx.x < 4)
      WarpInbox::open(&inboxes[threadIdx.x]);
  }

  // The blocks that share their stages.
  template <class Params>
  static WS_DEVICE int sharers(const Params& params) {
    return params.problem.tiling.cluster();
  }

  // A pair shares no loads, so its blocks take their jobs singly.
  template <class Params>
  WS_DEVICE StreamKScheduler(const Params& params, uint64_t* inboxes)
      : problem_(params.problem),
        token_(params.token),
        inboxes_(inboxes),
        paired_(S::kCanPair && params.schedule.paired),
        rank_(paired_ ? 0 : ptx::cluster_rank()),
        jobs_(problem_.tiling, params.schedule, paired_ ? blockIdx.x : ptx::cluster_index(),
              rank_) {}

  WS_DEVICE bool empty() const { return jobs_.empty(); }
  WS_DEVICE Job pop() { return jobs_.pop(); }
  // Among the blocks that share their loads.
  WS_DEVICE int rank() const { return rank_; }

  // Of a pair's warps only half store results, and each has the staging memory of two.
  WS_DEVICE int staging_of(int warp) const { return paired_ ? 2 * inbox_of(warp) : warp; }

  // Brings the slices of a split tile together. Returns whether this warp then has the whole sums.
  WS_DEVICE bool gather(const Job& job, typename S::Accumulators& sums, char* staging,
                        int warp) const {
    const StreamKFixup<S::kBlocks, S::kColumns / 2> fixup(problem_, token_, kWarpsInTile,
                                                          warp % kWarpsInTile);
    if (paired_) {
      const WarpInbox box(staging, &inboxes_[inbox_of(warp)]);
      if (const int keeper = warp / (kWarpsInTile / 2); keeper != ptx::cluster_rank()) {
        box.send(keeper, sums[0]);
        return false;
      }
      box.add_to(sums[0]);
    } else if (job.partial >= 0) {
      fixup.send(job.partial, sums);
      return false;
    } else if (job.helpers > 0) {
      fixup.add_from(blockIdx.x, problem_.tiling.cluster(), job.helpers, sums);
    }
    return true;
  }

 private:
  using WarpInbox = Inbox<S::kColumns / 2>;
  static constexpr int kWarpsInTile = S::kRows / S::kGroupRows * 4;

  static WS_DEVICE int inbox_of(int warp) { return warp % (kWarpsInTile / 2); }

  const Problem& problem_;
  uint64_t token_;
  uint64_t* inboxes_;
  bool paired_;
  int rank_;
  JobQueue jobs_;
};

}  // namespace warpsmith::matmul
