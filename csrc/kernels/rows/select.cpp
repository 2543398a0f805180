#include <algorithm>

#include "core/peel.h"
#include "core/pieces.h"
#include "kernels/rows/rows.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::rows {
namespace {

// Times beside these are for a softmax of 2^27 bfloat16 elements on an H100.
constexpr int kSharedPacksPerThread = 8;
// Of a row that blocks share. From 16 to 64 KiB measured within 1%, and 128 KiB 6% slower.
constexpr int kPieceBytes = 32 * 1024;
constexpr int kMostPieces = 2048;
// Of one row, and of a block's rows where those are shorter still.
constexpr int kStagedRowBytes = 320;
constexpr int kStagedBytes = 12 * 1024;

class Chooser {
 public:
  Chooser(const Situation& situation, Problem& problem)
      : situation_(situation),
        facts_(situation.facts),
        problem_(problem),
        packs_(larger<int64_t>(1, problem.width / situation.pack_width)),
        position_bytes_(situation.inputs * situation.element_bytes),
        row_bytes_(packs_ * situation.pack_width * position_bytes_) {}

  Selection<Shape> registers() {
    const int per_thread = kPacksPerThread / situation_.inputs;
    if (packs_ > int64_t{kMaxThreads} * kPacksPerThread)
      return Refusal{"the row does not fit in a block's registers"};
    cut(problem_, 1, situation_.pack_width);
    Shape shape{Kernel::kRegisters, kTeamBlockThreads};
    shape.even_rows = situation_.even_vectors;
    // A lane for each pack wins if few lanes are left idle: 127 us against 162 at width 8 on an
    // H200.
    const bool fills_team = packs_ == 3 || 8 * packs_ >= 7 * ceil_power_of_two(packs_);
    if (situation_.even_vectors && packs_ <= kWarpSize && fills_team) {
      shape.short_rows = true;
      shape.team = static_cast<int>(ceil_power_of_two(packs_));
      shape.packs_per_thread = 1;
      return shape;
    }
    // Few rows get more threads each, down to one pack a thread.
    const int64_t filling = smaller(packs_, facts_.resident_threads() / 2 / problem_.rows);
    const bool stretches =
        situation_.stretches && shape.even_rows && packs_ <= int64_t{kWarpSize} * kStretchedPacks;
    int64_t team = larger(ceil_div(packs_, stretches ? kStretchedPacks : per_thread), filling);
    // Lanes move a sector together, or two in longer rows. Each edge needs a thread of its own.
    const int64_t together = smaller<int64_t>(packs_, packs_ < 8 ? 2 : 4);
    const int64_t edges = smaller<int64_t>(max_edges(situation_.pack_width), problem_.width);
    team = larger(team, situation_.aligned_rows ? together : edges);
    team = team <= kWarpSize ? ceil_power_of_two(team) : round_up(team, kWarpSize);
    shape.team = static_cast<int>(smaller<int64_t>(team, kMaxThreads));
    shape.packs_per_thread = static_cast<int>(ceil_div(packs_, shape.team));
    if (shape.team > kWarpSize) shape.threads = shape.team;
    return shape;
  }

  // A row in the shared memory of `blocks` blocks.
  Selection<Shape> in_shared_memory(Kernel kernel, int64_t blocks) {
    if (!situation_.holds_rows) return Refusal{"this pass has no need to hold a row"};
    // Pieces begin on a 128-byte line wherever the row does.
    cut(problem_, blocks, int64_t{kPacksPerLine} * situation_.pack_width);
    const int64_t bytes = problem_.piece_length * position_bytes_;
    if (bytes > facts_.shared_bytes_per_block - kSharedMargin) {
      return Refusal{"the row does not fit in shared memory"};
    }
    if (problem_.rows * problem_.pieces.value() > kMaxBlocks) return kTooManyRows;
    const int64_t warps =
        ceil_div(ceil_div(bytes / kVectorBytes, kSharedPacksPerThread), kWarpSize);
    const auto threads = static_cast<int>(std::clamp<int64_t>(warps, 3, kMaxThreads / kWarpSize));
    return Shape{kernel, threads * kWarpSize, static_cast<int>(bytes)};
  }

  Selection<Shape> cluster() {
    if (!facts_.has_hopper_kernels) {
      return Refusal{"clusters need a Hopper GPU and a library built for 9.0a"};
    }
    const int most = smaller<int>(kMaxClusterBlocks, facts_.cluster_blocks);
    if (most < 2) return Refusal{"this share of the GPU holds no cluster"};
    const int64_t blocks = ceil_power_of_two(ceil_div(row_bytes_, kPieceBytes));
    return in_shared_memory(Kernel::kCluster, std::clamp<int64_t>(blocks, 2, most));
  }

  Selection<Shape> split() {
    // Every block of the second kernel merges all its row's pieces, which limits their number.
    const int64_t pieces = smaller<int64_t>(ceil_div(row_bytes_, kPieceBytes), kMostPieces);
    cut(problem_, pieces, int64_t{kSplitThreads} * situation_.pack_width);
    const int64_t blocks = problem_.rows * problem_.pieces.value();
    if (blocks > kMaxBlocks) return kTooManyRows;
    Shape shape{Kernel::kSplit, kSplitThreads};
    shape.workspace_bytes = blocks * situation_.state_bytes;
    return shape;
  }

  Selection<Shape> staged() {
    if (!situation_.dense) return Refusal{"staging needs contiguous, aligned tensors"};
    const int64_t row_bytes = problem_.width * position_bytes_;
    if (row_bytes > kStagedRowBytes) return Refusal{"the rows are too long to stage"};
    cut(problem_, 1, 1);
    Shape shape{Kernel::kStaged, kTeamBlockThreads};
    const int64_t turns = larger<int64_t>(1, kStagedBytes / (row_bytes * shape.threads));
    const int64_t filling = ceil_div(problem_.rows, facts_.resident_threads());
    shape.rows_per_block = static_cast<int>(smaller(turns, filling)) * shape.threads;
    shape.shared_bytes = static_cast<int>(shape.rows_per_block * row_bytes);
    if (ceil_div(problem_.rows, shape.rows_per_block) > kMaxBlocks) return kTooManyRows;
    return shape;
  }

  Selection<Shape> fastest() {
    if (!situation_.aligned_rows) {
      if (auto shape = staged()) return shape;
    }
    if (packs_ * situation_.inputs <= situation_.most_register_packs) return registers();
    const int64_t half_an_sm = facts_.shared_bytes_per_sm / 2 - 2 * kSharedMargin;
    if (row_bytes_ > half_an_sm || (row_bytes_ > kPieceBytes && problem_.rows < facts_.sm_count)) {
      auto shape = cluster();
      if (shape && shape.plan().shared_bytes <= half_an_sm) return shape;
    }
    if (auto shape = in_shared_memory(Kernel::kShared, 1)) return shape;
    return split();
  }

 private:
  const Situation& situation_;
  const DeviceFacts& facts_;
  Problem& problem_;
  int64_t packs_;
  int position_bytes_;  // of one element of every input
  int64_t row_bytes_;
};

}  // namespace

void cut(Problem& problem, int64_t pieces, int64_t granule) {
  problem.piece_length = piece_length_for(problem.width, pieces, granule);
  problem.pieces = Divisor(ceil_div(problem.width, problem.piece_length));
}

Selection<Shape> shape_for(const Situation& situation, Problem& problem,
                           std::optional<Kernel> kernel) {
  if (problem.rows == 0 || problem.width == 0) return Shape{kernel.value_or(Kernel::kRegisters)};
  Chooser chooser(situation, problem);
  if (!kernel) return chooser.fastest();
  switch (*kernel) {
    case Kernel::kRegisters:
      return chooser.registers();
    case Kernel::kShared:
      return chooser.in_shared_memory(Kernel::kShared, 1);
    case Kernel::kCluster:
      return chooser.cluster();
    case Kernel::kStaged:
      return chooser.staged();
    default:
      return chooser.split();
  }
}

}  // namespace warpsmith::rows
