// The Hopper kernel's tile, cluster and schedule: every choice is given a time, and the least wins.
#include <cmath>
#include <limits>

#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {
namespace {

// What becomes of the patches that do not fill a last wave.
enum class Tail : uint8_t {
  kWhole,
  kSliced,          // each is cut into equal slices
  kShared,          // they are shared among all clusters
  kSharedWithWave,  // and with them the wave before, so that no tile has more than one helper
};

struct Choice {
  int shape = 0;
  int cluster_rows = 1;
  int cluster_columns = 1;
  Tail tail = Tail::kWhole;
  int slices = 1;
  bool shares_sm = false;
};

constexpr int kFewestStepsInRun = 4;
constexpr int kMostSlices = 8;
constexpr int kLeastStages = 4;
constexpr int64_t kUncachedBytes = 32 << 20;

// One box where it can be, and two where blocks share the work or the halves differ.
Boxes boxes_of(int rows, bool transposed, bool halved) {
  if (transposed) return {static_cast<int>(ceil_div(rows, 64)), 64};
  return halved ? Boxes{2, rows / 2} : Boxes{1, rows};
}

SharedLayout layout_for(const Choice& choice, const Plan& plan, const DeviceFacts& facts) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  const Problem& problem = plan.problem;
  SharedLayout layout = plan.shared;
  layout.a = boxes_of(shape.rows(), problem.a.transposed, choice.cluster_columns > 1);
  layout.b = boxes_of(shape.columns, problem.b[0].transposed,
                      problem.epilogue.gated || choice.cluster_rows > 1);
  // Rows that a lacks get no room. The tensor cores read what follows instead, into dropped sums.
  const auto rows =
      problem.a.transposed ? shape.rows() : smaller<int64_t>(shape.rows(), round_up(problem.m, 8));
  layout.a_bytes = static_cast<int>(rows) * kSwizzledLineBytes;
  layout.stage_bytes = layout.a_bytes + layout.b.count * layout.b.rows * kSwizzledLineBytes;

  const int most =
      choice.shares_sm ? facts.shared_bytes_per_sm / 2 - 1024 : facts.shared_bytes_per_block;
  const int room = most - kBarrierBytes;
  const int boxes = shape.group_rows / kWgmmaRows * shape.columns / shape.store_columns();
  const int affordable =
      (room - kLeastStages * layout.stage_bytes) / shape.consumer_warps() / shape.store_bytes();
  layout.staging_bytes = layout.ragged ? kWarpRows * shape.ragged_pitch() * 2
                                       : std::clamp(affordable, 1, boxes) * shape.store_bytes();
  layout.stages =
      smaller((room - shape.consumer_warps() * layout.staging_bytes) / layout.stage_bytes,
              kMostWgmmaStages);
  return layout;
}

Tiling tiles_for(const Choice& choice, const Problem& problem) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  return {shape.rows(), problem.epilogue.gated ? shape.columns / 2 : shape.columns,
          choice.cluster_rows, choice.cluster_columns,
          static_cast<int>(ceil_div(problem.k, kWgmmaDepth))};
}

// A Schedule, before its divisors are worked out.
struct Shares {
  int clusters;
  int whole_patches;
  int shared_patches = 0;
  int span = 1;
  int quota = 1;
};

Shares shares_for(const Choice& choice, int patches, int steps, int resident) {
  if (choice.tail == Tail::kWhole) return {smaller(patches, resident), patches};
  const int shared = patches % resident + (choice.tail == Tail::kSharedWithWave ? resident : 0);
  const bool sliced = choice.tail == Tail::kSliced;
  const auto quota = static_cast<int>(sliced ? ceil_div(steps, choice.slices)
                                             : ceil_div(int64_t{shared} * steps, resident));
  const auto span = static_cast<int>(sliced ? round_up(steps, quota) : steps);
  const auto busy = static_cast<int>(ceil_div(int64_t{shared} * span, quota));
  return {patches > resident ? resident : busy, patches - shared, shared, span, quota};
}

// Near the largest of the terms, and above it where others come close.
double soft_max(std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms)
    sum += (term * term) * (term * term) * (term * term) * (term * term);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// In microseconds. The constants are a fit to 280 shapes of transformer layers on an H200, each
// timed in every plausible way. On those, its choice is about 3% slower than the best.
double estimate(const Choice& choice, const Plan& plan, const SharedLayout& layout,
                const Shares& shares, int steps, const DeviceFacts& facts) {
  constexpr double kCyclesPerMicrosecond = 1755;
  const Problem& problem = plan.problem;
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  const int cluster = choice.cluster_rows * choice.cluster_columns;
  const int resident = facts.sm_count / cluster;
  const double a_lines = smaller(shape.rows(), problem.m);
  // Every other transposed tile of such a width begins in the middle of a cache line.
  const bool straddles = problem.b[0].transposed && shape.columns % 64 != 0;
  const double b_lines = layout.b.count * layout.b.rows * (straddles ? 1.4 : 1);
  const double area = shape.rows() * shape.columns / (128.0 * 128.0);
  // With more than half the SMs taken, the next kernel's blocks find none that is free.
  const bool is_crowded = 2 * shares.clusters > resident;

  // A step waits for the tensor cores, the SM's intake, its instructions, L2, or L2's latency.
  const auto step = [&](int busy_clusters, double skew) {
    const double from_l2 = (a_lines / choice.cluster_columns + b_lines / choice.cluster_rows) *
                           skew * busy_clusters / resident;
    const double cycles = soft_max({area * (area > 1.5 ? 565 : 538), 1.6 * (a_lines + b_lines), 245,
                                    1.7 * from_l2, 1650.0 / layout.stages});
    const double doubled_up = choice.shares_sm && is_crowded ? 1 + 0.07 * a_lines / 64 : 1;
    return (cycles + 0.25 * from_l2) * doubled_up / kCyclesPerMicrosecond;
  };
  const Epilogue& work = problem.epilogue;
  const int extras = 2 * int{work.activates} + int{work.residual != nullptr} +
                     int{work.kept != nullptr} + int{layout.ragged};
  const double stores = area * (shape.store_columns() == 64 ? 1 : 1.2);
  const double epilogue = stores * (0.85 + 0.4 * extras);
  const double exposed = shape.alternating ? 0 : 0.6 + stores * 0.4 * extras;
  const double tile = larger(steps * step(resident, 1) + exposed, 0.8 * epilogue);

  const int waves = shares.whole_patches / resident;
  double time = waves * tile + epilogue;
  double fixed = 1.6 + (is_crowded && !choice.shares_sm ? 0.65 : 0) + (cluster > 1 ? 0.16 : 0);
  if (shares.shared_patches > 0) {
    // Clusters at different K share less in L2.
    const bool is_skewed = choice.tail != Tail::kSliced;
    const auto busy =
        static_cast<int>(ceil_div(int64_t{shares.shared_patches} * shares.span, shares.quota));
    const auto helpers = static_cast<double>(shares.span % shares.quota == 0
                                                 ? shares.span / shares.quota - 1
                                                 : ceil_div(shares.span - 1, shares.quota));
    time = (time + shares.quota * step(busy, is_skewed ? 1.4 : 1)) * (is_skewed ? 1.015 : 1);
    fixed += 0.7 + 0.43 * helpers + 0.6 * (helpers + 1) * area * a_lines / shape.rows();
  } else if (const int last_wave = shares.whole_patches % resident; last_wave > 0) {
    time += steps * step(last_wave, 1);
  }
  const double m = problem.m;
  const double n = problem.n * (work.gated ? 2.0 : 1.0);
  const double memory =
      0.42e-6 * static_cast<double>(problem.batches) * ((m + n) * problem.k + m * problem.n);
  const double both =
      std::sqrt(std::sqrt(time * time * time * time + memory * memory * memory * memory));
  return (both + fixed) * (shape.store_columns() == 64 ? 1 : 1.02);
}

// Calls visit(choice) with each way to schedule this tile and cluster.
template <class Visit>
void for_each_tail(Choice choice, int patches, int steps, int resident, Visit visit) {
  visit(choice);
  const int tail = patches % resident;
  if (tail == 0 || int64_t{steps} * resident > INT32_MAX / 4) return;
  choice.tail = Tail::kSliced;
  const int most = std::min({resident / tail, steps / kFewestStepsInRun, kMostSlices});
  for (choice.slices = 2; choice.slices <= most; ++choice.slices) visit(choice);
  choice.tail = Tail::kShared;
  if (tail * kMostSlices >= resident && tail * steps >= kFewestStepsInRun * resident) visit(choice);
  choice.tail = Tail::kSharedWithWave;
  if (patches > resident && steps >= kFewestStepsInRun) visit(choice);
}

Choice fastest_choice(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  Choice best;
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < kWgmmaShapeCount; ++index) {
    const WgmmaShape& shape = kWgmmaShapes[index];
    if (problem.epilogue.gated && !shape.can_gate()) continue;
    for (const Choice& arrangement : {Choice{index}, Choice{index, 2, 1}, Choice{index, 1, 2},
                                      Choice{index, 1, 1, Tail::kWhole, 1, true}}) {
      const Tiling tiling = tiles_for(arrangement, problem);
      const auto patches =
          static_cast<int>(tiling.count_patches(problem.batches, problem.m, problem.n));
      const int resident = facts.sm_count / tiling.cluster();
      // Multicasting the larger operand of an oblong tile measured slower than not multicasting.
      const bool shares_larger =
          (arrangement.cluster_rows > 1 && shape.groups == 1) ||
          (arrangement.cluster_columns > 1 && 2 * shape.columns <= shape.rows());
      if (resident == 0 || shares_larger) continue;
      if (arrangement.shares_sm && (!shape.shares_sm() || patches > resident)) continue;
      const SharedLayout layout = layout_for(arrangement, plan, facts);
      for_each_tail(arrangement, patches, tiling.steps, resident, [&](const Choice& choice) {
        const double time =
            estimate(choice, plan, layout, shares_for(choice, patches, tiling.steps, resident),
                     tiling.steps, facts);
        if (time >= least) return;
        least = time;
        best = choice;
      });
    }
  }
  return best;
}

// The search takes longer than a small product does, and models repeat their shapes.
Choice remembered_choice(const Plan& plan, const DeviceFacts& facts) {
  using Key = std::array<int64_t, 7>;
  thread_local std::array<std::pair<Key, Choice>, 127> memory{};
  const Problem& problem = plan.problem;
  const Epilogue& work = problem.epilogue;
  int64_t flags = 0;
  for (const bool flag : {problem.a.transposed, problem.b[0].transposed, work.gated, work.activates,
                          work.residual != nullptr, work.kept != nullptr}) {
    flags = 2 * flags + int{flag};
  }
  const Key key{problem.m,
                problem.n,
                problem.k,
                problem.batches,
                flags,
                facts.sm_count,
                facts.shared_bytes_per_sm};
  uint64_t hash = 0;
  for (const int64_t part : key) hash = hash * 1000003 + part;
  auto& entry = memory[hash % memory.size()];
  if (entry.first != key) entry = {key, fastest_choice(plan, facts)};
  return entry.second;
}

// Of several waves, each should be about square, to fit in L2. Within a single wave, the order that
// crosses the cluster measured up to 15% faster than that.
int band_for(const Tiling& tiling, const WgmmaShape& shape, int64_t patches,
             const DeviceFacts& facts) {
  if (patches * tiling.cluster() <= facts.sm_count) {
    const bool goes_down = tiling.cluster() == 1 ? shape.groups == 1 : tiling.cluster_columns > 1;
    return goes_down ? facts.sm_count : 1;
  }
  const double side =
      std::sqrt(1.0 * facts.sm_count * shape.columns / shape.rows()) / tiling.cluster_rows;
  return static_cast<int>(ceil_power_of_two(std::lround(0.75 * side)));
}

}  // namespace

void plan_wgmma(Plan& plan, const DeviceFacts& facts) {
  const Choice choice = remembered_choice(plan, facts);
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  Problem& problem = plan.problem;
  Tiling& tiling = problem.tiling = tiles_for(choice, problem);
  const int64_t patches = tiling.count_patches(problem.batches, problem.m, problem.n);
  tiling.cover(problem.batches, problem.m, problem.n, band_for(tiling, shape, patches, facts));

  const Shares shares =
      shares_for(choice, tiling.patches, tiling.steps, facts.sm_count / tiling.cluster());
  plan.schedule = {shares.clusters, shares.whole_patches, shares.shared_patches * shares.span,
                   Divisor(shares.span), Divisor(shares.quota)};
  plan.blocks = int64_t{shares.clusters} * tiling.cluster();
  plan.shape = choice.shape;
  plan.shared = layout_for(choice, plan, facts);
  const int64_t b_bytes =
      int64_t{problem.n} * problem.k * (problem.epilogue.gated ? 2 : 1) * size_of(plan.dtype);
  plan.shared.streams_b = shape.shares_sm() && tiling.patches == tiling.patches_across &&
                          tiling.cluster() == 1 && b_bytes >= kUncachedBytes;
}

}  // namespace warpsmith::matmul
