// The plan for a dimension other than the last.
#include "core/skew.h"
#include "kernels/softmax/situation.h"

namespace warpsmith::softmax {
namespace {

constexpr int kLineBytes = rows::kPacksPerLine * kVectorBytes;
// Of a block. Twice this measured 2% slower on an H100, and four times this 10%.
constexpr int kInterleavedBytes = 32 * 1024;

// What the threads of the columns kernel hold, before they are arranged in blocks.
struct ColumnThreads {
  int columns;     // of each thread
  int64_t in_run;  // threads whose columns lie side by side
  int64_t in_all;
  int a_line;  // threads whose accesses together make 128 bytes, or the least that can be a line
};

ColumnThreads choose_access(const Situation& situation, Plan& plan) {
  const int64_t rows = plan.problem.rows;
  const int64_t run = situation.even_rows;
  const int width = pack_width(plan);
  const int element_bytes = size_of(plan.input_dtype);
  if (situation.aligned_columns) {
    plan.access = ColumnAccess::kPacked;
    return {width, plan.problem.inner.value() / width, rows / width,
            kLineBytes / (width * element_bytes)};
  }
  const int sector = kSectorBytes / size_of(plan.output_dtype);
  const int per_warp = staggered_columns(width, sector);
  if (situation.can_overlap() && run >= int64_t{2} * per_warp && size_of(plan.output_dtype) == 2) {
    plan.access = ColumnAccess::kStaggered;
    const ColumnTiles warps(run, per_warp, sector - 1);
    plan.columns.cut = warps;
    return {width, warps.per_run.value() * kWarpSize, warps.count(rows) * kWarpSize, kWarpSize};
  }
  plan.access = ColumnAccess::kQuarters;
  const Quarters quarters(run);
  plan.columns.quarters = quarters;
  return {Quarters::kColumns, quarters.threads_per_run(), quarters.threads_for(rows),
          kLineBytes / element_bytes};
}

std::optional<Plan> plan_short_columns(const Situation& situation) {
  Plan plan = situation.plan;
  const int64_t length = plan.problem.width;
  if (situation.aligned_columns || !situation.can_overlap() || length > kLongestShortColumn) {
    return std::nullopt;
  }
  const int per_thread = length <= 8 ? kMostShortColumns : length <= 16 ? 2 : 1;
  const int span = per_thread * kColumnThreads;
  const int sector = kSectorBytes / size_of(plan.output_dtype);
  const int64_t run = situation.even_rows;
  if (2 * run < span) return std::nullopt;
  plan.variant = Variant::kColumns;
  plan.access = ColumnAccess::kShort;
  plan.threads = kColumnThreads;
  if (per_thread < kMostShortColumns) {
    plan.shared_bytes = skewed_bytes(static_cast<int>(length), span, size_of(plan.output_dtype));
  }
  plan.columns.cut = ColumnTiles(run, span - sector, sector - 1);
  return plan;
}

std::optional<Plan> plan_interleaved(const Situation& situation) {
  Plan plan = situation.plan;
  Problem& problem = plan.problem;
  const int64_t inner = problem.inner.value();
  if (situation.aligned_columns || !situation.contiguous_inputs || !situation.aligned_starts ||
      2 * inner > kColumnThreads) {
    return std::nullopt;
  }
  plan.variant = Variant::kColumns;
  plan.access = ColumnAccess::kInterleaved;
  plan.columns.block =
      column_block(kColumnThreads, inner, kColumnThreads, static_cast<int>(inner), 1);
  plan.threads = plan.columns.block.threads();
  plan.shared_bytes = column_scratch_bytes(plan.columns.block, pack_width(plan));
  const int64_t pieces =
      ceil_div(problem.width * inner * situation.input_bytes(), kInterleavedBytes);
  rows::cut(problem, pieces, int64_t{plan.columns.block.down} * 4 * pack_width(plan));
  plan.workspace_bytes = problem.pieces.value() * problem.rows * kStateBytes;
  return plan;
}

}  // namespace

Selection<Plan> plan_columns(const Situation& situation) {
  if (const auto plan = plan_short_columns(situation)) return *plan;
  Plan plan = situation.plan;
  Problem& problem = plan.problem;
  ColumnBlock& block = plan.columns.block;
  plan.variant = Variant::kColumns;
  const ColumnThreads threads = choose_access(situation, plan);
  const bool is_staggered = plan.access == ColumnAccess::kStaggered;
  const auto arrange = [&](int across) {
    // A thread's share. A third of this measured 40% slower: merging is then most of the work.
    const int positions = plan.access == ColumnAccess::kQuarters ? 32 : 12;
    block = column_block(kColumnThreads, threads.in_run, problem.width, across, positions);
    plan.threads = block.threads();
    plan.shared_bytes = column_scratch_bytes(block, threads.columns);
    plan.columns.tiles = Divisor(ceil_div(threads.in_all, block.columns()));
  };

  // The widest tile, down to half a line, that leaves room for a second block on the SM.
  const int64_t room = situation.facts.shared_bytes_per_sm / 2 - 2 * rows::kSharedMargin;
  for (const int across : {threads.a_line, is_staggered ? threads.a_line : threads.a_line / 2}) {
    arrange(across);
    const int64_t tile_bytes = ceil_div(problem.width, block.down) * plan.threads *
                               threads.columns * situation.input_bytes();
    if (plan.shared_bytes + tile_bytes <= room) {
      plan.keep_columns = true;
      plan.shared_bytes += static_cast<int>(tile_bytes);
      rows::cut(problem, 1, 1);
      return plan;
    }
  }

  if (const auto flat = plan_interleaved(situation)) return *flat;
  arrange((is_staggered ? 1 : 2) * threads.a_line);
  const int64_t tiles = plan.columns.tiles.value();
  const int64_t filling =
      situation.facts.resident_threads() * (is_staggered ? 3 : 2) / 2 / kColumnThreads / tiles;
  // Long pieces keep their states a small share of the traffic.
  const int64_t pieces =
      larger<int64_t>(1, smaller(filling, problem.width / larger(64, block.down * 8)));
  rows::cut(problem, pieces, int64_t{block.down} * 4);
  if (problem.pieces.value() > 1) {
    plan.workspace_bytes =
        problem.pieces.value() * tiles * block.columns() * threads.columns * kStateBytes;
  }
  return plan;
}

}  // namespace warpsmith::softmax
