#include "core/peel.h"
#include "kernels/reduction/walks.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {
namespace {

constexpr int kStagedThreads = 128;
// 8 KiB measured up to 10% slower on an H200, and 24 KiB 1%.
constexpr int kStagedBytes = 16 * 1024;
constexpr int kStagedLength = 256;
constexpr int kSmallestTeam = 16;
constexpr int kManyWaves = 16;
constexpr int64_t kFewestForTwoPasses = 1 << 18;
constexpr int64_t kLeastShrinkage = 32;
// Aligned runs of this length are read well enough in one pass: 62 us against 68 on an H200.
constexpr int kLongRunBytes = 512;

const char* complaint_about(const Args& args) {
  const TensorView& input = args.input;
  const TensorView& output = args.output;
  if (!is_floating(input.dtype)) return "the dtype is not float32, float16 or bfloat16";
  const bool wants_index = args.function == Function::kArgMax;
  if (wants_index ? output.dtype != DType::kInt64 : !is_floating(output.dtype)) {
    return "the output's dtype is not the function's";
  }
  if (output.rank() != input.rank()) return "the output's rank is not the input's";
  for (int dim = 0; dim < input.rank(); ++dim) {
    if (output.sizes[dim] != 1 && output.sizes[dim] != input.sizes[dim]) {
      return "an output dimension is neither 1 nor the input's";
    }
  }
  if (args.function == Function::kMaxAndTies && args.ties == nullptr && output.count() != 0) {
    return "there is no place for the ties";
  }
  const bool sums = args.function == Function::kSum || args.function == Function::kMean;
  if (!sums && input.count() == 0 && output.count() != 0) return "an empty row has no maximum";
  return nullptr;
}

Walks walks_of(const Args& args) {
  const TensorView& input = args.input;
  const DimOrder in_memory = memory_order(input);
  Walks walks;
  for (const int dim : in_memory) {
    if (args.output.sizes[dim] == 1) continue;
    walks.row_starts.append(input.sizes[dim], input.strides[dim]);
    walks.destinations.append(input.sizes[dim], args.output.strides[dim]);
  }
  // A position is argmax's result, so its rows cannot be walked in another order.
  const bool ordered = args.function == Function::kArgMax;
  for (const int dim : ordered ? logical_order(input.rank()) : in_memory) {
    if (args.output.sizes[dim] == 1) walks.along_row.append(input.sizes[dim], input.strides[dim]);
  }
  return walks;
}

Selection<Pass> ladder_step(Pass pass, Variant variant) {
  Problem& problem = pass.problem;
  if (pass.function == Function::kMaxAndTies) return Refusal{"counting maxima has no ladder"};
  if (pass.function == Function::kArgMax && problem.length > UINT32_MAX) {
    return Refusal{"an atomic holds only a 32-bit position"};
  }
  pass.threads = kLadderThreads;
  const int per_thread = variant == Variant::kShuffle ? kShuffleElementsPerThread : 1;
  problem.piece_length = int64_t{kLadderThreads} * per_thread;
  problem.pieces = Divisor(ceil_div(problem.length, problem.piece_length));
  if (problem.rows * problem.pieces.value() > kMaxBlocks) {
    return Refusal{"a block for every piece of every row is more than a grid holds"};
  }
  pass.partial_bytes = problem.rows * sizeof(uint64_t);
  return pass;
}

bool rows_are_aligned(const Pass& pass, const Walks& walks) {
  const int width = vector_width(pass.dtype);
  return pass.problem.input.fit == VectorFit::kDense && pass.problem.length % width == 0 &&
         walks.row_starts.strides_are_multiples_of(width);
}

bool runs_are_aligned(const StridedSource& input, const Walks& walks, int width) {
  return input.fit == VectorFit::kAligned && walks.along_row.rank() == 2 &&
         walks.along_row.count() < kShortPositions &&
         walks.row_starts.strides_are_multiples_of(width);
}

bool plan_short_rows(Pass& pass, const Walks& walks) {
  const int64_t packs = pass.problem.length / vector_width(pass.dtype);
  if (!rows_are_aligned(pass, walks) || walks.row_starts.rank() > 1 || packs > kWarpSize)
    return false;
  pass.kernel = Kernel::kShortRows;
  pass.threads = kRowThreads;
  pass.team = static_cast<int>(ceil_power_of_two(packs));
  return true;
}

// One wave of blocks that fills the GPU or, with more work than that, so many that the last wave
// does not matter. A wave and a third measured 4% slower than either.
int64_t pieces_for(const Pass& pass, int64_t packs, const DeviceFacts& facts) {
  const int64_t rows = pass.problem.rows;
  const int64_t one_wave = facts.resident_threads() / pass.team / rows;
  const int64_t per_thread = packs / pass.team;
  const bool fills = 5 * one_wave * rows * pass.team >= 4 * facts.resident_threads();
  if (per_thread <= (fills ? 64 : 16) * one_wave) return smaller(one_wave, per_thread / 4);
  return smaller(per_thread / 16, kManyWaves * facts.resident_threads() / pass.team / rows);
}

void plan_rows(Pass& pass, const Walks& walks, const DeviceFacts& facts) {
  const Problem& problem = pass.problem;
  const int width = vector_width(pass.dtype);
  const int64_t packs = ceil_div(problem.length, width);
  pass.kernel = Kernel::kRows;
  if (!walks.along_row.is_dense()) {
    pass.kernel =
        runs_are_aligned(problem.input, walks, width) ? Kernel::kAlignedRuns : Kernel::kStridedRows;
  }
  // Up to six vectors a thread, or eight where the team must also deal with the row's edges.
  const int64_t by_length = ceil_div(packs, rows_are_aligned(pass, walks) ? 6 : 8);
  // Few rows get more threads each, down to one pack a thread.
  const int64_t filling = smaller(packs, facts.resident_threads() / problem.rows);
  // A smaller team reads too little together, and each edge of a row needs a thread of its own.
  static_assert(kSmallestTeam >= max_edges(vector_width(DType::kFloat16)));
  const int64_t fewest = pass.kernel == Kernel::kRows ? kSmallestTeam : 4;
  // The largest team only if it fills the GPU in one wave, and so spares the second kernel.
  const int most =
      filling >= kMaxThreads && filling < kMaxThreads * 5 / 4 ? kMaxThreads : kRowThreads;
  pass.team = static_cast<int>(
      smaller<int64_t>(ceil_power_of_two(std::max({by_length, filling, fewest})), most));
  // A block that reads less than 8 KiB is done sooner than an SM can start the next.
  if (pass.team > kWarpSize && packs < 512 && filling <= kWarpSize) pass.team = kWarpSize;
  pass.threads = pass.team > kWarpSize ? pass.team : kRowThreads;
  cut_rows(pass, pieces_for(pass, packs, facts), int64_t{pass.team} * width);
}

// Whether the input is a contiguous [slabs, length, inner] of short rows that vectors do not fit.
bool plan_staged(Pass& pass, const Walks& walks) {
  const Problem& problem = pass.problem;
  const Axis row = walks.along_row.axis(0);
  const int64_t inner = row.stride;
  if (walks.along_row.rank() != 1 || inner == 0 || problem.rows % inner != 0) return false;
  Walk expected;
  expected.append(inner, 1);
  expected.append(problem.rows / inner, row.size * inner);
  if (expected != walks.row_starts) return false;

  const int width = vector_width(pass.dtype);
  const bool aligned = is_aligned(problem.input.data, kVectorBytes);
  // Smaller tiles where there are too few to fill the GPU.
  const int target = static_cast<int>(std::clamp<int64_t>(
      problem.rows * problem.length / 1024, 2048, kStagedBytes / size_of(pass.dtype)));
  const bool suits = inner == 1 ? row.size % width != 0 && row.size <= kStagedLength
                                : (inner % width != 0 || !aligned) && row.size * inner <= target;
  if (!suits) return false;
  const StagedConfig config = staged_config(problem.rows / inner, static_cast<int>(row.size),
                                            static_cast<int>(inner), kStagedThreads, target);
  pass.kernel = Kernel::kStaged;
  pass.threads = kStagedThreads;
  pass.team = config.lanes;
  pass.slabs = config.slabs;
  return true;
}

// Threads go side by side along whichever is closer in memory: a row's elements, or the rows.
bool rows_lie_side_by_side(const Walks& walks, int width) {
  if (walks.row_starts.rank() == 0) return false;
  const Axis row = walks.along_row.axis(0);
  const Axis across = walks.row_starts.axis(0);
  return walks.along_row.count() < width || (across.stride != 0 && across.stride < row.stride);
}

Selection<Pass> plan_pass(const Args& args, const DeviceFacts& facts, Variant variant) {
  const Walks walks = walks_of(args);
  if (!walks.along_row.fits_indexer() || !walks.row_starts.fits_indexer() ||
      !walks.destinations.fits_indexer()) {
    return kTooManyAxes;
  }
  Pass pass;
  pass.function = args.function;
  pass.dtype = args.input.dtype;
  Problem& problem = pass.problem;
  problem.input = strided_source(args.input, walks.along_row);
  problem.row_start = walks.row_starts.indexer();
  problem.rows = args.output.count();
  problem.length = walks.along_row.count();
  problem.output = args.output.data;
  problem.ties = args.ties;
  problem.output_dtype = args.output.dtype;
  problem.destination = walks.destinations.indexer();
  problem.plain_output = args.output.dtype == pass.dtype && walks.destinations.is_dense();
  if (args.function == Function::kMean) problem.divide_by(static_cast<float>(problem.length));

  if (variant != Variant::kVectorized) return ladder_step(pass, variant);
  if (problem.length > 0 && (plan_short_rows(pass, walks) || plan_staged(pass, walks))) return pass;
  if (rows_lie_side_by_side(walks, vector_width(pass.dtype))) {
    plan_columns(pass, walks, facts);
  } else {
    plan_rows(pass, walks, facts);
  }
  return pass;
}

// Where a row is several runs, the tensor that remains after reducing only along the runs or only
// across them, whichever leaves less. Each pass then has a layout that a fast kernel takes.
std::optional<TensorView> intermediate_of(const Args& args) {
  const TensorView& input = args.input;
  if (args.function == Function::kArgMax || args.function == Function::kMaxAndTies ||
      input.count() < kFewestForTwoPasses) {
    return std::nullopt;
  }
  const Walks walks = walks_of(args);
  const Walk& along_row = walks.along_row;
  const int64_t run = along_row.axis(0).size;
  const int64_t runs = along_row.count() / run;
  if (runs == 1 || larger(run, runs) < kLeastShrinkage) return std::nullopt;
  if (run * size_of(input.dtype) >= kLongRunBytes &&
      runs_are_aligned(strided_source(input, along_row), walks, vector_width(input.dtype))) {
    return std::nullopt;
  }

  TensorView intermediate{nullptr, DType::kFloat32, input.sizes, input.strides};
  int64_t covered = 1;
  int64_t stride = 1;
  for (const int dim : memory_order(input)) {
    if (args.output.sizes[dim] == 1) {
      const bool in_run = covered < run;
      covered *= input.sizes[dim];
      if (in_run == (run > runs)) intermediate.sizes[dim] = 1;
    }
    intermediate.strides[dim] = stride;
    stride *= intermediate.sizes[dim];
  }
  return intermediate;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  Plan plan;
  plan.variant = variant.value_or(Variant::kVectorized);
  if (args.output.count() == 0) return plan;

  const auto intermediate =
      plan.variant == Variant::kVectorized ? intermediate_of(args) : std::nullopt;
  const auto first =
      plan_pass({args.function, args.input, intermediate.value_or(args.output), args.ties}, facts,
                plan.variant);
  if (!first) return Refusal{first.reason()};
  plan.first = first.plan();
  plan.workspace_bytes = plan.first.partial_bytes;
  if (!intermediate) return plan;

  const auto second = plan_pass({args.function, *intermediate, args.output}, facts, plan.variant);
  if (!second) return Refusal{second.reason()};
  plan.second = second.plan();
  // A mean divides once, at the end.
  plan.second->problem.divide_by(plan.second->problem.divisor * plan.first.problem.divisor);
  plan.first.problem.divide_by(1.0F);
  plan.intermediate_bytes =
      round_up(intermediate->count() * size_of(DType::kFloat32), kVectorBytes);
  plan.workspace_bytes =
      plan.intermediate_bytes + larger(plan.first.partial_bytes, plan.second->partial_bytes);
  return plan;
}

}  // namespace warpsmith::reduction
