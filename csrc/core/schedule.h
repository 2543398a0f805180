// The jobs of a persistent grid, in which each cluster takes one after another.
#pragma once

#include "core/tiling.h"

namespace warpsmith {

// Clusters take whole patches in turn. So that none stands idle at the end, the last patches may be
// shared out instead (stream-K): their steps along K are laid end to end, and each cluster takes an
// equal run. Whoever has a patch's last step finishes it, with the sums of those before.
struct Schedule {
  int clusters = 0;
  int whole_patches = 0;
  int shared_steps = 0;
  Divisor span;   // steps that a shared patch counts for: its own, or a few more to align the runs
  Divisor quota;  // the length of a run
  // Every patch is one tile in two runs, and the GPU starts their two blocks as a cluster.
  bool paired = false;
};

class JobQueue {
 public:
  WS_HOST_DEVICE JobQueue(const Tiling& tiling, const Schedule& schedule, int cluster, int rank)
      : tiling_(tiling),
        schedule_(schedule),
        cluster_(cluster),
        rank_(rank),
        patch_(cluster),
        begin_(cluster * static_cast<int>(schedule.quota.value())),
        end_(smaller(begin_ + static_cast<int>(schedule.quota.value()), schedule.shared_steps)) {}

  WS_HOST_DEVICE bool empty() const { return patch_ >= schedule_.whole_patches && end_ <= begin_; }

  // A run is taken from its end. The sums that another cluster needs are then made first, and a
  // cluster waits only for lower ones, which the GPU starts no later.
  WS_HOST_DEVICE Job pop() {
    Job job{0, 0, 0, 0, tiling_.steps};
    int patch = patch_;
    if (patch_ < schedule_.whole_patches) {
      patch_ += schedule_.clusters;
    } else {
      const auto last = schedule_.span.divide_as<uint32_t>(end_ - 1);
      const int stop = static_cast<int>(last.remainder) + 1;
      const int start = end_ - stop;
      patch = schedule_.whole_patches + static_cast<int>(last.quotient);
      end_ = larger(begin_, start);
      job.first_step = end_ - start;
      job.steps = smaller(stop, tiling_.steps) - job.first_step;
      if (stop < tiling_.steps) {
        job.partial = cluster_ * tiling_.cluster() + rank_;
      } else {
        job.helpers =
            cluster_ - static_cast<int>(schedule_.quota.divide_as<uint32_t>(start).quotient);
      }
    }
    tiling_.place(job, patch, rank_);
    return job;
  }

 private:
  const Tiling& tiling_;
  const Schedule& schedule_;
  int cluster_;
  int rank_;
  int patch_;
  int begin_;
  int end_;
};

}  // namespace warpsmith
