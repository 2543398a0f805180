#include "kernels/projection/weights.h"

namespace warpsmith::projection {
namespace {

// The share of a step that starting a tile takes: an estimate, from its instructions.
constexpr double kStepsToStartTile = 0.3;
// The warps' sums for this many rows of the input, over all their turns, take 8 KiB.
constexpr int kSummedRows = 16;
constexpr int kStaticSharedBytes = 512;
constexpr int64_t kReservedSharedBytes = 1024 + kStaticSharedBytes;

// Sets the span and the output's width, and returns whether the weights suit the epilogue.
bool pair_up(const Args& args, Problem& problem) {
  problem.output_pitch = problem.columns;
  if (!args.epilogue.gated) return true;
  problem.output_pitch = problem.weights[0].count;
  problem.span = Divisor(problem.output_pitch);
  return args.weights.size() == 2 && problem.weights[1].count == problem.output_pitch;
}

const char* prologue_refusal(const Prologue& prologue, int64_t depth) {
  const bool has_post_norm = prologue.post_norm.weight != nullptr;
  if (has_post_norm != (prologue.skip != nullptr) || has_post_norm != (prologue.sum != nullptr))
    return "a post norm, its skip and its sum go together";
  for (const void* data : {prologue.norm.weight, prologue.post_norm.weight, prologue.skip,
                           static_cast<const void*>(prologue.sum)}) {
    if (data != nullptr && (depth % 8 != 0 || !is_aligned(data, kVectorBytes)))
      return "a norm's weight or its skip is not whole, aligned 16-byte vectors";
  }
  return nullptr;
}

Selection<Problem> describe(const Args& args) {
  const TensorView& input = args.input;
  const bool is_plain = args.format.bits >= 16;
  const bool has_norm = args.prologue.norm.weight != nullptr || args.prologue.skip != nullptr;
  if (!is_floating(input.dtype) || 8 * size_of(input.dtype) != larger(args.format.bits, 16) ||
      (args.format.bits == 32 && has_norm)) {
    return Refusal{"it takes float16 and bfloat16, and float32 with plain weights and no norm"};
  }
  if ((args.batches.count != 1 || args.epilogue.kept != nullptr) && (has_norm || !is_plain))
    return Refusal{"batches and kept sums need plain weights and no norm"};
  if (!is_matrix(input) || input.sizes[1] == 0 || args.batches.count * input.sizes[0] > kLargest)
    return Refusal{"the input is not a matrix with contiguous rows that hold something"};
  const int64_t depth = input.sizes[1];
  Problem problem;
  for (int i = 0; i < args.weights.size(); ++i) {
    const Weight& weight = args.weights[i];
    if (const char* reason = weight_refusal(weight, args.format, depth)) return Refusal{reason};
    if (is_plain ? weight.values.dtype != input.dtype : is_floating(weight.values.dtype))
      return Refusal{"a weight is neither codes nor of the input's dtype"};
    problem.weights[i] = rows_of(weight, args.format.bits);
    problem.columns += problem.weights[i].count;
  }
  problem.group_shift = group_shift(args.format, depth);
  if (problem.group_shift < 0) return Refusal{"a group is not 32, 64, 128, ... weights or a row"};
  if (args.format.is_fp8 && problem.group_shift < 7)
    return Refusal{"an fp8 group is shorter than 128"};
  if (const char* reason = prologue_refusal(args.prologue, depth)) return Refusal{reason};
  if (!pair_up(args, problem) || args.output.dtype != input.dtype || !args.output.is_contiguous() ||
      !(args.output.sizes == Dims{args.batches.count * input.sizes[0], problem.output_pitch})) {
    return Refusal{"the shapes do not fit each other"};
  }
  problem.input = input.data;
  problem.input_pitch = input.strides[0];
  problem.input_in_vectors = in_vectors(input) && depth % vector_width(input.dtype) == 0;
  problem.batches = args.batches;
  problem.rows = static_cast<int>(input.sizes[0]);
  problem.depth = static_cast<int>(depth);
  problem.prologue = args.prologue;
  problem.bits = args.format.bits;
  problem.is_fp8 = args.format.is_fp8;
  problem.row_bytes = static_cast<int>(row_bytes(problem.bits, depth));
  problem.weights_are_settled = args.weights_are_settled;
  problem.epilogue = args.epilogue;
  problem.output = args.output.data;
  problem.pairs = (problem.columns + 1) / 2;
  problem.steps = static_cast<int>(ceil_div(problem.row_bytes, kLineBytes));
  return problem;
}

int64_t tiles_of(const Problem& problem) {
  return ceil_div(problem.first_pair(1), kTilePairs);
}

void set_jumps(Problem& problem, int teams) {
  const Rows& first = problem.weights[0];
  for (const Rows& other : problem.weights) {
    const bool is_alike = other.pitch == first.pitch && other.groups_pitch == first.groups_pitch;
    if (other.count > 0 && !is_alike) return;
  }
  const int rows = teams * (problem.epilogue.gated ? kTilePairs : kTileRows);
  problem.tile_jump = rows * first.pitch;
  problem.groups_jump = rows * first.groups_pitch;
}

// At least two, so that a block reads 256 bytes of a row together.
int fastest_splits(const Problem& problem, int steps, int warps) {
  const int64_t tiles = tiles_of(problem);
  const auto cost = [&](int splits) {
    return static_cast<double>(ceil_div(tiles, warps / splits)) *
           (static_cast<double>(ceil_div(steps, splits)) + kStepsToStartTile);
  };
  int best = warps;
  for (int splits = warps / 2; splits >= 2; splits /= 2) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

// The next block's first loads would hold up this one's input. With 4 bits, whose unpacking takes
// as long as reading them, it pays to admit that block later. It must still start before any of
// these ends, or two of its kind land on one SM.
int admitting_step(const Problem& problem, int steps, int teams) {
  constexpr int kLatest = 16;
  constexpr int kStepsAfterAdmitting = 12;
  if (problem.bits != 4) return 0;
  const int64_t warp_steps = ceil_div(tiles_of(problem), teams) * ceil_div(steps, problem.splits);
  return static_cast<int>(std::clamp<int64_t>(warp_steps - kStepsAfterAdmitting, 0, kLatest));
}

// For launches that each take plan.segment of K.
Selection<Plan> plan_blocks(Plan plan, const Args& args, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  Problem segment = problem;
  segment.keep_segment(0, plan.segment);
  const int stages = plan.has_short_ring ? kShortRingStages : ring_stages(facts.code_capability);
  const int ring_bytes =
      stages * stage_bytes(problem.bits, run_units(problem.bits, problem.group_shift));
  const int64_t line_bytes = int64_t{problem.input_bytes()} * segment.staged_pitch;
  const int64_t input_bytes = (problem.staged_rows(1) - problem.staged_rows(0)) * line_bytes;
  const auto bytes_beside_input = [&](int64_t warps) {
    const int64_t sums = warps * kSummedRows * kTileRows * static_cast<int>(sizeof(float));
    return warps * ring_bytes + problem.staged_rows(0) * line_bytes +
           larger(sums, args.prologue.norm.weight != nullptr ? line_bytes : 0);
  };
  // A row has at least one warp to stage it.
  const auto rows_beside = [&](int64_t warps) {
    const int64_t room = facts.shared_bytes_per_block - kStaticSharedBytes;
    return smaller(warps, (room - bytes_beside_input(warps)) / input_bytes);
  };
  const int wanted = smaller(problem.rows, kMostBlockRows);
  plan.warps = 2 * rows_beside(kMostWarps) >= wanted ? kMostWarps : kMostWarps / 2;
  if (rows_beside(plan.warps) < 1) return Refusal{"a row of the input exceeds shared memory"};
  const int64_t passes = ceil_div(problem.rows, smaller<int64_t>(wanted, rows_beside(plan.warps)));
  problem.block_rows = static_cast<int>(ceil_div(problem.rows, passes));
  plan.shared_bytes =
      static_cast<int>(bytes_beside_input(plan.warps) + problem.block_rows * input_bytes);

  const auto fits_twice = [&](int bytes) {
    return 2 * (bytes + kReservedSharedBytes) <= facts.shared_bytes_per_sm;
  };
  if (args.weights_are_settled && facts.has_dependent_launch() && problem.bits == 16 &&
      !plan.has_short_ring && !fits_twice(plan.shared_bytes)) {
    Plan shorter = plan;
    shorter.has_short_ring = true;
    if (auto other = plan_blocks(shorter, args, facts); fits_twice(other.plan().shared_bytes))
      return other;
  }

  // If the next projection's blocks do not fit beside these, they fall two to an SM as these leave,
  // and a step takes a fifth longer. Its input is about a quarter as long, and with all eight rows
  // too long for that.
  const int64_t next_bytes = bytes_beside_input(plan.warps) + problem.block_rows * input_bytes / 4;
  const bool admits_next =
      !args.weights_are_settled || problem.block_rows == kMostBlockRows ||
      plan.shared_bytes + next_bytes + 2 * kReservedSharedBytes <= facts.shared_bytes_per_sm;

  // All passes run at once, so that one read from memory serves them all.
  // With a block on every SM, the next kernel's cannot fall two to one.
  const int64_t most = larger<int64_t>(1, facts.sm_count / (passes * problem.batches.count));
  const bool fills_gpu = args.weights_are_settled && facts.has_dependent_launch();
  const auto slices = static_cast<int>(fills_gpu ? most : smaller<int64_t>(problem.pairs, most));
  problem.slices = Divisor(slices);
  problem.slice_pairs = problem.pairs / slices;
  problem.longer_slices = problem.pairs % slices;
  problem.batch_blocks = Divisor(slices * passes);
  plan.blocks = static_cast<int>(slices * passes * problem.batches.count);
  problem.splits = fastest_splits(problem, segment.steps, plan.warps);
  const int teams = plan.warps / problem.splits;
  set_jumps(problem, teams);
  problem.admitting_step = admits_next ? admitting_step(problem, segment.steps, teams) : INT32_MAX;
  // Each thread finishes at most one pair for one row.
  problem.turns =
      smaller(kSummedRows, problem.splits * kWarpSize / kTilePairs) / problem.block_rows;
  if (facts.has_dependent_launch()) {
    // Measured on an H200. A longer prefetch fills the queues that the running kernel needs.
    problem.prefetched_steps = !args.weights_are_settled ? 2 : problem.bits >= 16 ? 1 : 0;
  } else {
    // The input goes first, and the prefetch keeps memory busy only while a norm is computed. As
    // an RTX 4090 on an H100, that takes 2.5% off a decoding step.
    problem.weights_are_settled = false;
    problem.prefetched_steps = problem.bits >= 16 && args.prologue.norm.weight != nullptr ? 2 : 0;
  }
  if (!segment.is_last_segment)
    plan.workspace_bytes = sizeof(float) * 2 * problem.batches.count * problem.rows * problem.pairs;
  return plan;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (variant == Variant::kUnpacked) return Refusal{"it is a step before matmul"};
  const auto described = describe(args);
  if (!described) return Refusal{described.reason()};
  Plan plan{Variant::kStreaming, described.plan(), args.input.dtype};
  const Problem& problem = plan.problem;
  if (problem.rows == 0 || problem.pairs == 0) return plan;

  // A norm needs its whole row.
  const bool is_whole = args.prologue.norm.weight != nullptr || args.prologue.skip != nullptr;
  const int group = problem.group_shift == kOneGroup ? 1 : 1 << problem.group_shift;
  const int unit = larger(step_depth(problem.bits), group);
  for (plan.segment = problem.depth;;) {
    auto planned = plan_blocks(plan, args, facts);
    if (planned || is_whole || plan.segment <= unit) return planned;
    plan.segment = static_cast<int>(round_up(ceil_div(plan.segment, 2), unit));
  }
}

Selection<UnpackPlan> select(const UnpackArgs& args, const DeviceFacts& /*facts*/,
                             std::optional<Variant> /*variant*/) {
  const TensorView& output = args.output;
  if (!is_floating(output.dtype) || !is_matrix(output) || !in_vectors(output) ||
      (output.sizes[0] > 0 && output.strides[0] < round_up(output.sizes[1], 8))) {
    return Refusal{"the output's rows are not floating, aligned and padded to 8 elements"};
  }
  if (args.format.bits >= 16) return Refusal{"the weight is not quantised"};
  if (const char* reason = weight_refusal(args.weight, args.format, output.sizes[1]))
    return Refusal{reason};
  if (args.weight.values.sizes[0] != output.sizes[0])
    return Refusal{"the shapes do not fit each other"};
  const int64_t eights = ceil_div(output.sizes[1], 8);
  return UnpackPlan{Variant::kUnpacked,
                    rows_of(args.weight, args.format.bits),
                    args.format.bits,
                    args.format.is_fp8,
                    output.dtype,
                    output.data,
                    output.strides[0],
                    Divisor(eights),
                    Divisor(args.format.group_size / 8),
                    eights * output.sizes[0]};
}

}  // namespace warpsmith::projection
