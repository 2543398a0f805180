// A model of the Hopper kernel's time. Its constants are a fit to shapes of transformer layers on
// an H200, each timed in some dozens of ways. Its choice is about 2% slower than the best of those.
#include <cmath>

#include "kernels/matmul/wgmma_choice.h"

namespace warpsmith::matmul {
namespace {

constexpr double kCyclesPerMicrosecond = 1755;

// Near the largest of the terms, and above it where others come close.
double soft_max(std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms)
    sum += (term * term) * (term * term) * (term * term) * (term * term);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// What a line of an operand asks of L2. Multicast takes most of that away, and the fewer tiles
// share the line, the likelier it is that a block waits for it to come from memory.
double demand_on_l2(int cluster_tiles, int64_t tiles) {
  return (cluster_tiles > 1 ? 0.2 : 1) * (1 + 2.08 * cluster_tiles / static_cast<double>(tiles));
}

double area_of(const WgmmaShape& shape) {
  return shape.rows() * shape.columns / (128.0 * 128.0);
}

// A step waits for the tensor cores, shared memory, the SM's intake, its instructions, L2, or L2's
// latency. `load` is the share of the SMs that are busy.
double step_time(const Choice& choice, const Problem& problem, const SharedLayout& layout,
                 double load) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  const double a_lines = smaller(shape.rows(), problem.m);
  const double b_stored = layout.b.count * layout.b.rows;
  // Transposed tiles of such a width begin in the middle of a cache line.
  const bool straddles = problem.b[0].transposed && shape.columns % 64 != 0;
  const double b_lines = b_stored * (straddles ? 1.47 : 1);
  const double lines_read = 1.0 * shape.rows() / kWgmmaRows * (kWgmmaRows + shape.columns);
  const double from_l2 =
      load * (a_lines * demand_on_l2(choice.cluster_columns, ceil_div(problem.n, shape.columns)) +
              b_lines * demand_on_l2(choice.cluster_rows, ceil_div(problem.m, shape.rows())));
  // Alternating groups have short steps, so their ring hides less of the wait for a line that comes
  // from memory, as it does where few tiles share it.
  const bool waits_for_memory =
      shape.alternating && (problem.m <= 3 * shape.rows() || problem.n <= 3 * shape.columns);
  const double latency = waits_for_memory ? 2625 : 1750;
  const double cycles =
      soft_max({512 * area_of(shape), 0.72 * (lines_read + a_lines + b_stored),
                1.34 * (a_lines + b_lines), 193, 1.58 * from_l2, latency / layout.stages});
  return (cycles + 0.2 * from_l2) / kCyclesPerMicrosecond;
}

// To bring a tile's slices together. `area` is that of its rows that exist.
double merge_time(const Choice& choice, const Shares& shares, double area) {
  if (shares.shared_patches == 0) return 0;
  if (choice.tail == Tail::kPaired) return 0.43 + 1.7 * area;
  const auto helpers = static_cast<double>(shares.span % shares.quota == 0
                                               ? shares.span / shares.quota - 1
                                               : ceil_div(shares.span - 1, shares.quota));
  return 0.72 + 0.43 * helpers + 0.71 * (helpers + 1) * area;
}

}  // namespace

double estimate(const Choice& choice, const Problem& problem, const SharedLayout& layout,
                const Shares& shares, const DeviceFacts& facts) {
  const WgmmaShape& shape = kWgmmaShapes[choice.shape];
  const int cluster = choice.cluster_rows * choice.cluster_columns;
  const int resident = facts.sm_count / cluster;
  const double busy = 1.0 * shares.clusters / resident;
  const double filled = 1.0 * smaller(shape.rows(), problem.m) / shape.rows();
  // With more than half the SMs taken, the next kernel's blocks find none that is free.
  const bool is_crowded = busy > 0.5;
  const double doubled_up = choice.shares_sm && is_crowded ? 1 + 0.02 * filled : 1;
  // A cluster's block that has no tile still draws power.
  const int64_t tiles_along = choice.cluster_rows > 1 ? ceil_div(problem.m, shape.rows())
                                                      : ceil_div(problem.n, shape.columns);
  const double spare = cluster > 1 ? 1 + 0.7 * static_cast<double>(tiles_along % 2) /
                                             static_cast<double>(larger<int64_t>(tiles_along, 32))
                                   : 1;
  const auto step = [&](double load) {
    return step_time(choice, problem, layout, load) * doubled_up * spare;
  };

  const Epilogue& work = problem.epilogue;
  const int extras =
      2 * int{work.activates} + int{work.residual != nullptr} + int{work.kept != nullptr};
  const double narrowness = shape.store_columns() == 64   ? 1
                            : shape.store_columns() == 32 ? 1.14
                                                          : 1.31;
  const double stores = area_of(shape) * (choice.swapped ? 1.17 : narrowness);
  const double ragged =
      layout.ragged ? (1 + shape.columns / 116.0) * shape.group_rows / kWgmmaRows : 0;
  const double beyond_stores = stores * 0.4 * extras + ragged;
  const double epilogue = stores + beyond_stores;
  const double exposed = shape.alternating ? 0 : 0.86 + beyond_stores;

  const auto steps = static_cast<double>(steps_of(problem));
  const int waves = shares.whole_patches / resident;
  double time = waves == 0 ? 0 : waves * larger(steps * step(1) + exposed, epilogue);
  if (shares.shared_patches > 0) {
    const double load = 1.0 * shares.sharing_clusters() / resident;
    // Clusters at different K share less in L2.
    time = choice.has_equal_slices() ? time + shares.quota * step(load)
                                     : 1.06 * (time + shares.quota * step(1.17 * load));
  } else if (const int last_wave = shares.whole_patches % resident; last_wave > 0) {
    time += steps * step(1.0 * last_wave / resident);
  }
  time += choice.tail == Tail::kPaired ? epilogue / 2 : epilogue;

  const double m = problem.m;
  const double n = problem.n * (work.gated ? 2.0 : 1.0);
  const double elements =
      static_cast<double>(problem.batches) * ((m + n) * problem.k + m * problem.n);
  const double memory = 0.42e-6 * elements * (1 + 0.5 * (1 - busy));
  const double both =
      std::sqrt(std::sqrt(time * time * time * time + memory * memory * memory * memory));
  const double start =
      1.4 + (is_crowded && !choice.shares_sm ? 0.82 : 0) + (cluster > 1 ? 0.15 : 0);
  // A chain of such products keeps the GPU at its power limit, where the largest tile gains most.
  const bool saves_power = layout.b_is_settled && !shape.alternating && area_of(shape) >= 2;
  return (saves_power ? 0.95 : 1) * (start + both) +
         merge_time(choice, shares, area_of(shape) * filled);
}

}  // namespace warpsmith::matmul
