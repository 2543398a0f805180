#include <cmath>

#include "kernels/experts/stack.h"
#include "kernels/experts/streaming.h"
#include "kernels/projection/weights.h"

namespace warpsmith::experts {
namespace {

using projection::kMostWarps;
using projection::kTilePairs;

// Every block looks through all the slots.
constexpr int kMostStreamedSlots = 1024;

// While the second product waits for its input. On an H200, two take 4% off one token's time, and
// more gain nothing.
constexpr int kPrefetchedSteps = 2;

// The experts that random choices reach.
double experts_reached(const Choices& choices) {
  const double missed = 1 - smaller(1.0, 1.0 * choices.top_k / choices.groups);
  return choices.groups * (1 - std::pow(missed, choices.slots / choices.top_k));
}

// The warps that share a tile's steps.
int fastest_splits(int tiles, int steps, int rows) {
  const auto cost = [&](int splits) {
    return static_cast<double>(ceil_div(tiles, kMostWarps / splits)) *
           (static_cast<double>(ceil_div(steps, splits)) + 0.3);
  };
  int best = 2;
  for (int splits = 4; splits <= kMostWarps && tiles * splits * rows <= kMostSums; splits *= 2) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

Selection<StreamingPlan> describe(const StreamingArgs& args) {
  const TensorView& input = args.input;
  const Choices& choices = args.choices;
  const projection::Format& format = args.weight.format;
  if (size_of(input.dtype) != 2 || !is_floating(input.dtype))
    return Refusal{"it takes float16 and bfloat16"};
  if (!projection::is_matrix(input) || !projection::in_vectors(input) || input.sizes[1] % 8 != 0 ||
      input.sizes[1] == 0)
    return Refusal{"the input's rows are not whole, aligned vectors that hold something"};
  const int64_t depth = input.sizes[1];
  if (const char* reason = stack_refusal(args.weight, input.dtype, depth)) return Refusal{reason};
  const auto weight = as_matrix(args.weight);
  if (!weight) return Refusal{"the experts' rows are not evenly spaced"};
  if (const char* reason = projection::weight_refusal(*weight, format, depth))
    return Refusal{reason};
  const int shift = projection::group_shift(format, depth);
  if (shift < (format.bits == 8 ? 7 : 5))
    return Refusal{
        "a group is not a row, or a power of two from 32 weights, or from 128 of 8 bits"};
  if (choices.slots > kMostStreamedSlots) return Refusal{"the tokens have more than 1,024 slots"};
  const bool routes = args.logits.data != nullptr;
  if (routes && (size_of(args.logits.dtype) != 2 || choices.groups > kMostRoutedExperts ||
                 choices.top_k > smaller(choices.groups, kMostSummedSlots)))
    return Refusal{"it routes by 16-bit logits among up to 256 experts, to at most 8 of them"};
  const bool sums_slots = args.weights.data != nullptr || (routes && !args.gate);
  if (sums_slots && choices.top_k > kMostSummedSlots) return Refusal{"it adds up at most 8 slots"};
  const int64_t n = args.weight.values.sizes[1];
  const int tokens = choices.slots / choices.top_k;
  if (n % 2 != 0 || n == 0 || choices.groups == 0 ||
      args.weight.values.sizes[0] != choices.groups || (sums_slots && args.gate) ||
      input.sizes[0] != (args.gate ? tokens : choices.slots) || args.output.dtype != input.dtype ||
      !args.output.is_contiguous() ||
      !(args.output.sizes == Dims{sums_slots ? tokens : choices.slots, args.gate ? n / 2 : n})) {
    return Refusal{"the shapes do not fit each other"};
  }

  StreamingPlan plan;
  plan.dtype = input.dtype;
  // Each length of a run is a kernel to compile, so groups of 64 make do with runs of 32.
  plan.run_units = projection::run_units(format.bits, shift == 6 ? 5 : shift);
  StreamingProblem& problem = plan.problem;
  problem.choices = choices;
  problem.expert_pairs = static_cast<int>(n / 2);
  problem.slots_a_row = Divisor(args.gate ? choices.top_k : 1);
  problem.gated = args.gate.has_value();
  problem.gate = args.gate.value_or(Gate());
  problem.weights = args.weights;
  problem.router = {args.logits, tokens, choices.groups, choices.top_k, false, args.normalizes};
  projection::Problem& matrix = problem.matrix;
  matrix.input = input.data;
  matrix.input_pitch = input.strides[0];
  matrix.depth = static_cast<int>(depth);
  matrix.weights[0] = projection::rows_of(*weight, format.bits);
  matrix.weights[0].bias = args.bias;
  matrix.columns = matrix.weights[0].count;
  matrix.pairs = matrix.columns / 2;
  matrix.bits = format.bits;
  matrix.is_fp8 = format.is_fp8;
  matrix.group_shift = shift;
  matrix.row_bytes = static_cast<int>(projection::row_bytes(format.bits, depth));
  matrix.epilogue.gated = problem.gated && !problem.gate.interleaved;
  matrix.epilogue.residual = args.residual;
  matrix.span = Divisor(matrix.epilogue.gated ? n / 2 : 1);
  matrix.output = args.output.data;
  matrix.output_pitch = static_cast<int>(args.output.sizes[1]);
  matrix.keep_segment(0, matrix.depth);
  return plan;
}

}  // namespace

Selection<StreamingPlan> select(const StreamingArgs& args, const DeviceFacts& facts,
                                std::optional<StreamingVariant> /*variant*/) {
  const auto described = describe(args);
  if (!described || args.choices.slots == 0) return described;
  StreamingPlan plan = described.plan();
  StreamingProblem& problem = plan.problem;
  projection::Problem& matrix = problem.matrix;
  const Choices& choices = problem.choices;
  const int tokens = choices.slots / choices.top_k;
  const int fixed_bytes =
      kMostWarps * ring_stages(facts.code_capability) *
          projection::stage_bytes(matrix.bits, plan.run_units) +
      (kMostSums + kMostSums / kMostWarps) * kTilePairs * 2 * static_cast<int>(sizeof(float));
  const int64_t line_bytes = int64_t{2} * matrix.staged_pitch;
  const int64_t room = (facts.shared_bytes_per_block - fixed_bytes) / line_bytes;
  // Twice an expert's mean share, so that most are read once.
  const int64_t wanted = std::min({2 * ceil_div(choices.slots, choices.groups) + 1, int64_t{tokens},
                                   int64_t{projection::kMostBlockRows}});
  matrix.block_rows =
      problem.sums_slots() || problem.routes() ? 1 : static_cast<int>(smaller(wanted, room));
  problem.staged_rows = problem.sums_slots() ? choices.top_k : matrix.block_rows;
  if (room < larger(problem.staged_rows, 1))
    return Refusal{"the input's rows exceed shared memory"};
  plan.shared_bytes = static_cast<int>(fixed_bytes + problem.staged_rows * line_bytes);

  // A block on each SM, as long as its sums have room.
  const int64_t busy = problem.sums_slots() ? tokens : std::lround(experts_reached(choices));
  const int64_t all_tiles = ceil_div(problem.expert_pairs, kTilePairs);
  const int most_tiles = kMostSums / (problem.sums_slots() ? kMostWarps : 2 * matrix.block_rows);
  const int64_t waves = ceil_div(busy * all_tiles, int64_t{most_tiles} * facts.sm_count);
  const auto slices = static_cast<int>(std::clamp<int64_t>(
      waves * facts.sm_count / busy, ceil_div(all_tiles, most_tiles), problem.expert_pairs));
  matrix.slices = Divisor(slices);
  matrix.slice_pairs = problem.expert_pairs / slices;
  matrix.longer_slices = problem.expert_pairs % slices;
  const auto tiles = static_cast<int>(ceil_div(matrix.first_pair(1), kTilePairs));
  matrix.prefetched_steps = kPrefetchedSteps;
  const int64_t blocks = int64_t{slices} * (problem.sums_slots() ? tokens : choices.slots);
  if (blocks > INT32_MAX) return Refusal{"a block for every slice is more than a grid holds"};
  plan.blocks = static_cast<int>(blocks);
  matrix.splits = problem.sums_slots()
                      ? static_cast<int>(kMostWarps / ceil_power_of_two(choices.top_k))
                      : fastest_splits(tiles, matrix.steps, matrix.block_rows);
  const int teams = problem.sums_slots() ? 1 : kMostWarps / matrix.splits;
  const int64_t jump =
      int64_t{teams} * (matrix.epilogue.gated ? kTilePairs : projection::kTileRows);
  matrix.tile_jump = jump * matrix.weights[0].pitch;
  matrix.groups_jump = jump * matrix.weights[0].groups_pitch;
  return plan;
}

// On an H200 the two ways meet there, with 128 experts of 768 in 16 bits and in 4.
bool should_stream(const Choices& choices) {
  return choices.slots <= 2 * int64_t{choices.groups};
}

bool should_sum_slots(const Choices& choices) {
  return choices.top_k <= kMostSummedSlots && choices.slots <= 1.1 * experts_reached(choices);
}

}  // namespace warpsmith::experts
