// The Hopper kernel's tile, cluster and schedule: every choice is given a time, and the least wins.
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/matmul/wgmma_choice.h"

namespace warpsmith::matmul {
namespace {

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

  if (layout.b_is_settled && !choice.shares_sm) layout.least_bytes = facts.shared_bytes_per_sm / 2;

  const int most =
      choice.shares_sm ? facts.shared_bytes_per_sm / 2 - 1024 : facts.shared_bytes_per_block;
  const int room = most - kBarrierBytes;
  const int boxes = shape.group_rows / kWgmmaRows * shape.columns / shape.store_columns();
  // A pair's inboxes need all of it.
  const int affordable = choice.tail == Tail::kPaired
                             ? boxes
                             : (room - kLeastStages * layout.stage_bytes) / shape.consumer_warps() /
                                   shape.store_bytes();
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
          choice.cluster_rows, choice.cluster_columns, steps_of(problem)};
}

// The transposed store adds a bias and no more.
bool may_swap(const Plan& plan) {
  const Epilogue& work = plan.problem.epilogue;
  // Only b is streamed past L2. Swapped, 32 x 6144 x 4096 takes a quarter longer on an H200.
  const int64_t b_bytes = int64_t{plan.problem.n} * plan.problem.k * size_of(plan.dtype);
  if (plan.problem.m <= kWgmmaRows && b_bytes >= kUncachedBytes) return false;
  return !work.activates && work.residual == nullptr && work.kept == nullptr && !plan.shared.ragged;
}

void swap_operands(Plan& plan) {
  Problem& problem = plan.problem;
  std::swap(problem.a, problem.b[0]);
  std::swap(problem.m, problem.n);
  std::swap(plan.repacks[0], plan.repacks[1]);
  if (problem.extension_k > 0) std::swap(plan.more[0], plan.more[1]);
  plan.shared.swapped = true;
}

bool is_worth_estimating(const Choice& choice, const Problem& problem, int patches, int resident) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  if (resident == 0 || (problem.epilogue.gated && !shape.can_gate())) return false;
  if ((choice.swapped && !shape.can_swap()) || shape.is_fp8 != problem.scales.exist()) return false;
  for (const int start : problem.part_starts) {
    if (start != INT32_MAX && start % (choice.swapped ? shape.rows() : shape.columns) != 0)
      return false;
  }
  if (choice.shares_sm) return shape.shares_sm() && patches <= resident;
  if (choice.cluster_columns > 1) return problem.n > tiles_for(choice, problem).tile_columns;
  if (choice.cluster_rows == 1) return true;
  // Beyond a few rows of small tiles, sharing b measured slower than sharing a.
  return problem.m > shape.rows() && (shape.groups > 1 || problem.m <= 4 * shape.rows());
}

// Blocks that start early take whatever room there is, and two of one kernel on an SM hold up a
// whole chain of them. So with a few rows, a product is like the streaming kernels around it: half
// of every SM. With more it takes whole SMs. Up to 64 rows, multicast and an uneven last wave
// then measured slower on an H200.
bool suits_chain(const Choice& choice, const Plan& plan, bool ends_on_part_of_wave) {
  const int rows = plan.shared.swapped ? plan.problem.n : plan.problem.m;
  if (choice.shares_sm) return rows <= projection::kMostFusedRows && choice.tail != Tail::kPaired;
  if (rows > kWgmmaRows) return true;
  const bool is_even = !ends_on_part_of_wave || choice.tail == Tail::kSharedWithWave;
  return choice.cluster_rows * choice.cluster_columns == 1 && is_even &&
         kWgmmaShapes[choice.shape].groups == 1;
}

// Calls visit(choice) with each way to schedule this tile and cluster.
template <class Visit>
void for_each_tail(Choice choice, int patches, int steps, int resident, Visit visit) {
  visit(choice);
  const int tail = patches % resident;
  if (tail == 0 || int64_t{steps} * resident > INT32_MAX / 4) return;
  const int most = std::min({resident / tail, steps / kFewestStepsInRun, kMostSlices});
  if (most >= 2 && patches < resident && choice.cluster_rows * choice.cluster_columns == 1 &&
      kWgmmaShapes[choice.shape].can_pair() && !choice.swapped) {
    choice.tail = Tail::kPaired;
    choice.slices = 2;
    visit(choice);
  }
  choice.tail = Tail::kSliced;
  for (choice.slices = 2; choice.slices <= most; ++choice.slices) visit(choice);
  choice.tail = Tail::kShared;
  if (tail * kMostSlices >= resident && tail * steps >= kFewestStepsInRun * resident) visit(choice);
  choice.tail = Tail::kSharedWithWave;
  if (patches > resident && steps >= kFewestStepsInRun) visit(choice);
}

// Calls visit(choice, its time) with each way to run the plan's problem as it stands.
template <class Visit>
void for_each_choice(const Plan& plan, const DeviceFacts& facts, Visit visit) {
  const Problem& problem = plan.problem;
  for (int index = 0; index < kWgmmaShapeCount; ++index) {
    for (Choice arrangement :
         {Choice{index}, Choice{index, 2, 1}, Choice{index, 1, 2}, Choice{index, 1, 1, true}}) {
      arrangement.swapped = plan.shared.swapped;
      const Tiling tiling = tiles_for(arrangement, problem);
      const auto patches =
          static_cast<int>(tiling.count_patches(problem.batches, problem.m, problem.n));
      const int resident = facts.sm_count / tiling.cluster();
      if (!is_worth_estimating(arrangement, problem, patches, resident)) continue;
      const bool is_uneven =
          patches > resident && patches % resident > 0 && tiling.steps >= kFewestStepsInRun;
      for_each_tail(arrangement, patches, tiling.steps, resident, [&](const Choice& choice) {
        if (plan.shared.b_is_settled && !suits_chain(choice, plan, is_uneven)) return;
        const Shares shares = shares_for(choice, patches, tiling.steps, resident);
        visit(choice, estimate(choice, problem, layout_for(choice, plan, facts), shares, facts));
      });
    }
  }
}

Choice fastest_choice(Plan plan, const DeviceFacts& facts) {
  Choice best;
  std::pair least{true, std::numeric_limits<double>::infinity()};
  const auto keep_fastest = [&](const Choice& choice, double time) {
    // In a chain, half an SM comes before any time, where suits_chain() allows it.
    const std::pair rank{plan.shared.b_is_settled && !choice.shares_sm, time};
    if (rank >= least) return;
    least = rank;
    best = choice;
  };
  for_each_choice(plan, facts, keep_fastest);
  if (may_swap(plan)) {
    swap_operands(plan);
    for_each_choice(plan, facts, keep_fastest);
  }
  return best;
}

// The search takes longer than a small product does, and models repeat their shapes.
Choice remembered_choice(const Plan& plan, const DeviceFacts& facts) {
  using Key = std::array<int64_t, 10>;
  thread_local std::array<std::pair<Key, Choice>, 127> memory{};
  const Problem& problem = plan.problem;
  const Epilogue& work = problem.epilogue;
  int64_t flags = 0;
  for (const bool flag : {problem.a.transposed, problem.b[0].transposed, work.gated, work.activates,
                          work.residual != nullptr, work.kept != nullptr, problem.scales.exist(),
                          plan.shared.b_is_settled}) {
    flags = 2 * flags + int{flag};
  }
  const Key key{problem.m,
                problem.n,
                problem.k,
                problem.extension_k,
                problem.part_starts[0],
                problem.part_starts[1],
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
// crosses the cluster, or in which neighbours share the larger operand, measured up to 15% faster.
int band_for(const Tiling& tiling, const WgmmaShape& shape, int64_t patches,
             const DeviceFacts& facts) {
  if (patches * tiling.cluster() <= facts.sm_count) {
    const bool goes_down =
        tiling.cluster() == 1 ? shape.columns > shape.rows() : tiling.cluster_columns > 1;
    return goes_down ? facts.sm_count : 1;
  }
  const double side =
      std::sqrt(1.0 * facts.sm_count * shape.columns / shape.rows()) / tiling.cluster_rows;
  return static_cast<int>(ceil_power_of_two(std::lround(0.75 * side)));
}

}  // namespace

Shares shares_for(const Choice& choice, int patches, int steps, int resident) {
  if (choice.tail == Tail::kWhole) return {smaller(patches, resident), patches};
  const int shared = patches % resident + (choice.tail == Tail::kSharedWithWave ? resident : 0);
  const bool sliced = choice.has_equal_slices();
  const auto quota = static_cast<int>(sliced ? ceil_div(steps, choice.slices)
                                             : ceil_div(int64_t{shared} * steps, resident));
  const auto span = static_cast<int>(sliced ? round_up(steps, quota) : steps);
  Shares shares{resident, patches - shared, shared, span, quota};
  if (patches <= resident) shares.clusters = shares.sharing_clusters();
  return shares;
}

void plan_wgmma(Plan& plan, const DeviceFacts& facts) {
  const Choice choice = remembered_choice(plan, facts);
  if (choice.swapped) swap_operands(plan);
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  Problem& problem = plan.problem;
  Tiling& tiling = problem.tiling = tiles_for(choice, problem);
  const int64_t patches = tiling.count_patches(problem.batches, problem.m, problem.n);
  tiling.cover(problem.batches, problem.m, problem.n, band_for(tiling, shape, patches, facts));

  const Shares shares =
      shares_for(choice, tiling.patches, tiling.steps, facts.sm_count / tiling.cluster());
  plan.schedule = shares.schedule(choice.tail == Tail::kPaired);
  plan.blocks = int64_t{shares.clusters} * tiling.cluster();
  // Those beyond the schedule's find no job, and only hold their places.
  if (plan.shared.b_is_settled && choice.shares_sm) plan.blocks = facts.sm_count;
  plan.shape = choice.shape;
  plan.shared = layout_for(choice, plan, facts);
  const int64_t b_bytes =
      int64_t{problem.n} * problem.k * (problem.epilogue.gated ? 2 : 1) * size_of(plan.dtype);
  plan.shared.streams_b = shape.shares_sm() && tiling.patches == tiling.patches_across &&
                          tiling.cluster() == 1 && b_bytes >= kUncachedBytes;
}

}  // namespace warpsmith::matmul
