// Finds the jobs of groups whose sizes are on the GPU, with no table made beforehand.
//
// Jobs are numbered group after group. A warp looks at 32 groups at a time, with a lane each, and
// running totals over the lanes say where each group's rows and jobs end.
#pragma once

#include "device/warp.cuh"
#include "kernels/experts/problem.h"

namespace warpsmith::experts {

inline constexpr unsigned kAllLanes = 0xffffffffU;

// Every lane of a warp makes each call.
template <bool IsGradient>
class GroupedJobs {
 public:
  WS_DEVICE explicit GroupedJobs(const Problem& problem) : problem_(problem) {
    if (!IsGradient && problem.fills_rest && has_bad_sizes()) first_group_ += problem.groups + 1;
  }

  // Whether there is a patch with this number. The numbers that it is given must not fall.
  WS_DEVICE bool seek(int patch) {
    while (patch >= of_lane(kWarpSize - 1, end_patch_)) {
      if (first_group_ + kWarpSize >= problem_.groups + 2 * int{problem_.fills_rest}) return false;
      take_next_groups();
    }
    return true;
  }

  // Of the patch that was last sought.
  WS_DEVICE GroupJob job(int patch, int rank = 0) const {
    const int owner = __popc(__ballot_sync(kAllLanes, patch >= end_patch_));
    const int size = of_lane(owner, size_);
    const int down = tiles_down(size);
    GroupJob job{{first_group_ + owner}, of_lane(owner, end_row_) - size, size};
    problem_.tiling.place(job, down,
                          patch - of_lane(owner, end_patch_) + problem_.tiling.patches(down), rank);
    // An empty group has one step, of zeros.
    job.steps = larger(divided_up(IsGradient ? size : problem_.k, problem_.step_depth), 1);
    if constexpr (!IsGradient) {
      job.first += job.row;
      job.count = smaller(size - job.row, problem_.tiling.tile_rows);
    }
    return job;
  }

 private:
  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static WS_DEVICE int of_lane(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }
  static WS_DEVICE int divided_up(int count, int power_of_two) {
    return (count + power_of_two - 1) >> (__ffs(power_of_two) - 1);
  }

  WS_DEVICE int tiles_down(int size) const {
    return divided_up(IsGradient ? problem_.m : size, problem_.tiling.tile_rows);
  }

  WS_DEVICE int size_of(int group) const {
    return group < problem_.groups ? problem_.sizes[group] : 0;
  }

  WS_DEVICE bool has_bad_sizes() const {
    int total = 0;
    for (int first = 0; first < problem_.groups; first += kWarpSize) {
      const int size = size_of(first + lane());
      if (__any_sync(kAllLanes, size < 0 || size > problem_.rows)) return true;
      total += of_lane(kWarpSize - 1, warp_running_total(size));
      if (total > problem_.rows) return true;
    }
    return false;
  }

  WS_DEVICE void take_next_groups() {
    first_group_ += kWarpSize;
    const int group = first_group_ + lane();
    const bool is_rest = problem_.fills_rest && group >= problem_.groups;
    const int wanted = is_rest ? problem_.rows : size_of(group);
    const int given = smaller(larger(wanted, 0), problem_.rows);
    const int end = of_lane(kWarpSize - 1, end_row_) + warp_running_total(given);
    end_row_ = smaller(end, problem_.rows);
    size_ = end_row_ - smaller(end - given, problem_.rows);
    const bool is_taken = (group < problem_.groups || is_rest) &&
                          (problem_.only_group < 0 || group == problem_.only_group);
    end_patch_ = of_lane(kWarpSize - 1, end_patch_) +
                 warp_running_total(is_taken ? problem_.tiling.patches(tiles_down(size_)) : 0);
  }

  const Problem& problem_;
  int first_group_ = -kWarpSize;
  // Of this lane's group.
  int size_ = 0;
  int end_row_ = 0;
  int end_patch_ = 0;
};

}  // namespace warpsmith::experts
