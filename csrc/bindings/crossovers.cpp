#include "bindings/crossovers.h"

#include <algorithm>
#include <atomic>

namespace warpsmith::binding {
namespace {

// An earlier one is never freed, since another thread may be reading it.
std::atomic<const std::vector<Crossovers>*> measured{nullptr};

}  // namespace

void set_crossovers(std::vector<Crossovers> all) {
  measured = all.empty() ? nullptr : new std::vector<Crossovers>(std::move(all));
}

Contest& latest_contest() {
  thread_local Contest contest;
  return contest;
}

const char* verdict(const Contest& contest, const DeviceFacts& facts, const char* untuned) {
  latest_contest() = contest;
  const auto* all = measured.load();
  if (all == nullptr || contest.kind == nullptr) return untuned;
  for (const Crossovers& own : *all) {
    if (own.dtype != contest.dtype || own.kind != contest.kind || own.gpu != facts.name) continue;
    const auto passed = std::upper_bound(own.flops.begin(), own.flops.end(), contest.flops);
    const bool wins = own.wins_smallest == ((passed - own.flops.begin()) % 2 == 0);
    return wins ? nullptr : "`warpsmith tune` measured PyTorch faster on such calls";
  }
  return untuned;
}

}  // namespace warpsmith::binding
