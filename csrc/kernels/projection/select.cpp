#include "kernels/projection/projection.h"

namespace warpsmith::projection {
namespace {

constexpr int64_t kLargest = 1 << 28;
constexpr int kOneGroup = 30;
// The share of a step that starting a tile takes: an estimate, from its instructions.
constexpr double kStepsToStartTile = 0.3;
// The warps' sums for this many rows of the input, over all their turns, take 8 KiB.
constexpr int kSummedRows = 16;
constexpr int kStaticSharedBytes = 256;
constexpr int64_t kReservedSharedBytes = 1024 + kStaticSharedBytes;
// In a decoding step on an H200, 0 and 6 are 1 to 2% slower. With codes, none is fastest.
constexpr int kPrefetchedSteps = 2;

bool is_matrix(const TensorView& view) {
  return view.rank() == 2 && (view.strides[1] == 1 || view.sizes[1] <= 1 || view.count() == 0);
}

bool in_vectors(const TensorView& view) {
  if (view.count() == 0) return true;
  return is_aligned(view.data, kVectorBytes) &&
         (view.sizes[0] <= 1 || view.strides[0] % vector_width(view.dtype) == 0);
}

int64_t row_bytes(int bits, int64_t depth) {
  return bits == 16 ? 2 * depth : round_up(depth, kUnitDepth) * bits / 8;
}

const char* weight_refusal(const Weight& weight, const Format& format, int64_t depth) {
  const TensorView& values = weight.values;
  if (!is_matrix(values) ||
      values.sizes[1] * size_of(values.dtype) != row_bytes(format.bits, depth))
    return "a weight is not a matrix with contiguous rows of the input's length";
  if (larger(values.sizes[0], depth) > kLargest) return "a dimension has more than 2^28 entries";
  if (!in_vectors(values) || row_bytes(format.bits, depth) % kVectorBytes != 0)
    return "a weight's rows are not whole, aligned 16-byte vectors";
  if (format.is_fp8 && format.bits != 8) return "fp8 codes have 8 bits";
  if (format.bits == 16) return nullptr;
  if ((format.bits != 4 && format.bits != 8) || format.group_size <= 0 ||
      format.group_size % 8 != 0) {
    return "the codes are not of 4 or 8 bits, in groups of a multiple of 8";
  }
  const bool fits =
      is_matrix(weight.groups) && weight.groups.dtype == DType::kBits32 &&
      weight.groups.sizes == Dims{values.sizes[0], ceil_div(depth, format.group_size)};
  return fits ? nullptr : "the groups do not fit the codes";
}

Rows rows_of(const Weight& weight, int bits) {
  return {static_cast<const char*>(weight.values.data),
          weight.values.strides[0] * size_of(weight.values.dtype),
          static_cast<const uint32_t*>(weight.groups.data),
          bits == 16 ? 0 : weight.groups.strides[0],
          weight.bias,
          static_cast<int>(weight.values.sizes[0])};
}

// Negative if the kernel has no such groups.
int group_shift(const Format& format, int64_t depth) {
  if (format.bits == 16 || format.group_size >= depth) return kOneGroup;
  for (int shift = 5; shift < kOneGroup; ++shift) {
    if (format.group_size == int64_t{1} << shift) return shift;
  }
  return -1;
}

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
  if (size_of(input.dtype) != 2 || !is_floating(input.dtype))
    return Refusal{"it takes float16 and bfloat16"};
  if (!is_matrix(input) || input.sizes[1] == 0 || input.sizes[0] > kLargest)
    return Refusal{"the input is not a matrix with contiguous rows that hold something"};
  const int64_t depth = input.sizes[1];
  Problem problem;
  for (int i = 0; i < args.weights.size(); ++i) {
    const Weight& weight = args.weights[i];
    if (const char* reason = weight_refusal(weight, args.format, depth)) return Refusal{reason};
    if (weight.values.dtype != (args.format.bits == 16 ? input.dtype : DType::kBits8))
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
      !(args.output.sizes == Dims{input.sizes[0], problem.output_pitch})) {
    return Refusal{"the shapes do not fit each other"};
  }
  problem.input = input.data;
  problem.input_pitch = input.strides[0];
  problem.input_in_vectors = in_vectors(input) && depth % 8 == 0;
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

// At least two, so that a block reads 256 bytes of a row together.
int fastest_splits(const Problem& problem, int steps, int warps) {
  const int64_t tiles = ceil_div(ceil_div(problem.pairs, problem.slices), kTilePairs);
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

// For launches that each take plan.segment of K.
Selection<Plan> plan_blocks(Plan plan, const Args& args, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  Problem segment = problem;
  segment.keep_segment(0, plan.segment);
  const int stages = ring_stages(facts.code_capability);
  const int ring_bytes =
      stages * stage_bytes(problem.bits, run_units(problem.bits, problem.group_shift));
  const int64_t line_bytes = int64_t{2} * segment.staged_pitch();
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

  // If the next projection's blocks do not fit beside these, they fall two to an SM as these leave,
  // and a step takes a fifth longer. Its input is about a quarter as long, and with all eight rows
  // too long for that.
  const int64_t next_bytes = bytes_beside_input(plan.warps) + problem.block_rows * input_bytes / 4;
  problem.admits_next =
      !args.weights_are_settled || problem.block_rows == kMostBlockRows ||
      plan.shared_bytes + next_bytes + 2 * kReservedSharedBytes <= facts.shared_bytes_per_sm;

  // All passes run at once, so that one read from memory serves them all.
  // With a block on every SM, the next kernel's cannot fall two to one.
  const int64_t most = larger<int64_t>(1, facts.sm_count / passes);
  problem.slices = static_cast<int>(smaller<int64_t>(problem.pairs, most));
  plan.blocks = static_cast<int>(problem.slices * passes);
  problem.splits = fastest_splits(problem, segment.steps, plan.warps);
  // Each thread finishes at most one pair for one row.
  problem.turns =
      smaller(kSummedRows, problem.splits * kWarpSize / kTilePairs) / problem.block_rows;
  problem.prefetched_steps = problem.bits == 16 ? kPrefetchedSteps : 0;
  if (facts.has_dependent_launch()) {
    problem.prefetched_steps += args.weights_are_settled ? 0 : stages;
  } else {
    // The input goes first, and the prefetch keeps memory busy only while a norm is computed. As
    // an RTX 4090 on an H100, that takes 2.5% off a decoding step.
    problem.weights_are_settled = false;
    if (args.prologue.norm.weight == nullptr) problem.prefetched_steps = 0;
  }
  if (!segment.is_last_segment)
    plan.workspace_bytes = sizeof(float) * 2 * problem.rows * problem.pairs;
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
  if (args.format.bits == 16) return Refusal{"the weight is not quantised"};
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
