#include "core/peel.h"
#include "core/walk.h"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/situation.h"

namespace warpsmith::softmax {
namespace {

// Times beside these are for 2^27 bfloat16 elements on an H100.
constexpr int kSplitThreads = 256;
// Where teams are parts of warps. 256 measured up to 3% slower, and 64 up to 30%.
constexpr int kTeamBlockThreads = 128;
// With two, a width just past a power of two leaves half the lanes idle: 312 us against 193 at 520.
constexpr int kPacksPerThread = 4;
// Longer rows wait in shared memory, where they cost no registers and so no occupancy.
constexpr int kRegisterPacks = 512;
constexpr int kSharedPacksPerThread = 8;
// Of a row that blocks share. From 16 to 64 KiB measured within 1%, and 128 KiB 6% slower.
constexpr int kPieceBytes = 32 * 1024;
constexpr int kMostPieces = 2048;
// Half of this measured up to 5% slower, and twice this 16 to 50%.
constexpr int kStagedBytes = 12 * 1024;
constexpr int kStagedWidth = 160;

constexpr Refusal kNotLastDim{"this kernel works along the last dimension only"};
constexpr Refusal kTooManyRows{"a block for every row is more than a grid holds"};

const char* complaint_about(const Args& args) {
  if (args.inputs.size() != input_count(args.function)) {
    return "the number of tensors is not the function's";
  }
  const TensorView& output = args.output;
  if (args.dim < 0 || args.dim >= output.rank()) return "the dimension is out of range";
  if (!output.is_contiguous()) return "the output is not contiguous";
  const DType input = args.inputs[0].dtype;
  for (const TensorView& view : args.inputs) {
    if (view.sizes != output.sizes || view.dtype != input) {
      return "the tensors differ in dtype or shape";
    }
  }
  if (!is_floating(input) || !is_floating(output.dtype)) {
    return "the dtype is not float32, float16 or bfloat16";
  }
  const DType wide_side = args.inputs.size() == 1 ? output.dtype : input;
  if (input != output.dtype && wide_side != DType::kFloat32) {
    return "softmax can widen to float32, and convert in no other way";
  }
  return nullptr;
}

Walk walk_of_rows(const TensorView& view, int along) {
  Walk rows;
  for (const int dim : logical_order(view.rank())) {
    if (dim != along) rows.append(view.sizes[dim], view.strides[dim]);
  }
  return rows;
}

Selection<Plan> plan_ladder_step(const Situation& situation, Variant variant) {
  Plan plan = situation.plan;
  if (plan.problem.rows > kMaxBlocks) return kTooManyRows;
  plan.variant = variant;
  plan.threads = kLadderThreads;
  return plan;
}

Selection<Plan> plan_registers(const Situation& situation) {
  if (!situation.along_last_dim()) return kNotLastDim;
  const int64_t packs = situation.packs();
  if (packs > int64_t{kMaxThreads} * 4)
    return Refusal{"the row does not fit in a block's registers"};
  Plan plan = situation.plan;
  plan.variant = Variant::kRegisters;
  // A lane for each pack wins if few lanes are left idle: 127 us against 162 at width 8 on an H200.
  const bool fills_team = packs == 3 || 8 * packs >= 7 * ceil_power_of_two(packs);
  if (situation.even_vectors && packs <= kWarpSize && fills_team) {
    plan.short_rows = true;
    plan.team = static_cast<int>(ceil_power_of_two(packs));
    plan.threads = kTeamBlockThreads;
    plan.packs_per_thread = 1;
    return plan;
  }
  // Few rows get more threads each, down to one pack a thread.
  const int64_t filling =
      smaller(packs, situation.facts.resident_threads() / 2 / plan.problem.rows);
  const int per_thread = kPacksPerThread / input_count(plan.function);
  int64_t team = larger(ceil_div(packs, per_thread), filling);
  // Lanes move a sector together, or two in longer rows. Each edge needs a thread of its own.
  const int64_t together = smaller<int64_t>(packs, packs < 8 ? 2 : 4);
  team = larger<int64_t>(team, situation.aligned_rows ? together : max_edges(pack_width(plan)));
  team = team <= kWarpSize ? ceil_power_of_two(team) : round_up(team, kWarpSize);
  plan.team = static_cast<int>(smaller<int64_t>(team, kMaxThreads));
  plan.packs_per_thread = static_cast<int>(ceil_div(packs, plan.team));
  plan.threads = plan.team > kWarpSize ? plan.team : kTeamBlockThreads;
  cut_rows(plan.problem, 1, pack_width(plan));
  return plan;
}

// A row in the shared memory of `blocks` blocks.
Selection<Plan> plan_in_shared_memory(const Situation& situation, Variant variant, int64_t blocks) {
  if (!situation.along_last_dim()) return kNotLastDim;
  Plan plan = situation.plan;
  plan.variant = variant;
  // Pieces begin on a 128-byte line wherever the row does.
  cut_rows(plan.problem, blocks, int64_t{kPacksPerLine} * pack_width(plan));
  const int64_t bytes = plan.problem.piece_length * situation.input_bytes();
  if (bytes > situation.facts.shared_bytes_per_block - kSharedMargin) {
    return Refusal{"the row does not fit in shared memory"};
  }
  if (plan.problem.rows * plan.problem.pieces.value() > kMaxBlocks) return kTooManyRows;
  plan.shared_bytes = static_cast<int>(bytes);
  const int64_t threads = ceil_div(bytes / kVectorBytes, kSharedPacksPerThread);
  plan.threads = static_cast<int>(
      std::clamp<int64_t>(round_up(threads, kWarpSize), 3 * kWarpSize, kMaxThreads));
  return plan;
}

Selection<Plan> plan_cluster(const Situation& situation) {
  if (!situation.facts.has_hopper_kernels) {
    return Refusal{"clusters need a Hopper GPU and a library built for 9.0a"};
  }
  const int64_t blocks = ceil_power_of_two(ceil_div(situation.row_bytes(), kPieceBytes));
  return plan_in_shared_memory(situation, Variant::kCluster,
                               std::clamp<int64_t>(blocks, 2, kMaxClusterBlocks));
}

Selection<Plan> plan_split(const Situation& situation) {
  if (!situation.along_last_dim()) return kNotLastDim;
  Plan plan = situation.plan;
  Problem& problem = plan.problem;
  plan.variant = Variant::kSplit;
  plan.threads = kSplitThreads;
  // Every block of the second kernel merges all its row's pieces, which limits their number.
  const int64_t pieces =
      smaller<int64_t>(ceil_div(situation.row_bytes(), kPieceBytes), kMostPieces);
  cut_rows(problem, pieces, int64_t{kSplitThreads} * pack_width(plan));
  if (problem.rows * problem.pieces.value() > kMaxBlocks) return kTooManyRows;
  plan.workspace_bytes = problem.rows * problem.pieces.value() * kStateBytes;
  return plan;
}

Selection<Plan> plan_staged(const Situation& situation) {
  if (!situation.contiguous_inputs) return Refusal{"staging needs contiguous inputs"};
  Plan plan = situation.plan;
  const Problem& problem = plan.problem;
  const int64_t inner = problem.inner.value();
  const int target = kStagedBytes / size_of(plan.input_dtype);
  if (problem.width * inner > target) return Refusal{"the rows are too long to stage"};
  const StagedConfig config = staged_config(problem.rows / inner, static_cast<int>(problem.width),
                                            static_cast<int>(inner), kTeamBlockThreads, target);
  plan.variant = Variant::kStaged;
  plan.threads = kTeamBlockThreads;
  plan.team = config.lanes;
  plan.slabs = config.slabs;
  plan.shared_bytes =
      input_count(plan.function) * plan.slabs.staging_bytes(size_of(plan.input_dtype)) +
      plan.slabs.staging_bytes(size_of(plan.output_dtype));
  if (plan.shared_bytes > situation.facts.shared_bytes_per_block)
    return Refusal{"the rows are too long to stage"};
  return plan;
}

Selection<Plan> plan_variant(const Situation& situation, Variant variant) {
  switch (variant) {
    case Variant::kRegisters:
      return plan_registers(situation);
    case Variant::kShared:
      return plan_in_shared_memory(situation, variant, 1);
    case Variant::kCluster:
      return plan_cluster(situation);
    case Variant::kSplit:
      return plan_split(situation);
    case Variant::kStaged:
      return plan_staged(situation);
    case Variant::kColumns:
      return plan_columns(situation);
    default:
      return plan_ladder_step(situation, variant);
  }
}

Selection<Plan> plan_fastest(const Situation& situation) {
  const Problem& problem = situation.plan.problem;
  const bool aligned =
      situation.along_last_dim() ? situation.aligned_rows : situation.aligned_columns;
  if (!aligned && (!situation.along_last_dim() || problem.width <= kStagedWidth)) {
    if (auto staged = plan_staged(situation)) return staged;
  }
  if (!situation.along_last_dim() || (!aligned && problem.width < 16))
    return plan_columns(situation);
  if (situation.packs() * input_count(situation.plan.function) <= kRegisterPacks) {
    return plan_registers(situation);
  }
  const int64_t sm_bytes = situation.facts.shared_bytes_per_sm;
  if (situation.row_bytes() > sm_bytes / 2 - 2 * kSharedMargin ||
      (situation.row_bytes() > kPieceBytes && problem.rows < situation.facts.sm_count)) {
    auto cluster = plan_cluster(situation);
    if (cluster && cluster.plan().shared_bytes <= sm_bytes / 2 - 2 * kSharedMargin) return cluster;
  }
  if (auto shared = plan_in_shared_memory(situation, Variant::kShared, 1)) return shared;
  return plan_split(situation);
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const TensorView& output = args.output;
  Situation situation{{}, facts};
  Plan& plan = situation.plan;
  plan.variant = variant.value_or(Variant::kRegisters);
  plan.function = args.function;
  plan.input_dtype = args.inputs[0].dtype;
  plan.output_dtype = output.dtype;
  if (output.count() == 0) return plan;

  Problem& problem = plan.problem;
  int64_t inner = 1;
  for (int dim = args.dim + 1; dim < output.rank(); ++dim) inner *= output.sizes[dim];
  problem.output = output.data;
  problem.width = output.sizes[args.dim];
  problem.rows = output.count() / problem.width;
  problem.inner = Divisor(inner);

  const int width = pack_width(plan);
  const bool aligned_output = is_aligned(output.data, width * size_of(output.dtype));
  situation.aligned_starts = aligned_output;
  situation.aligned_rows = aligned_output && problem.width % width == 0;
  situation.even_vectors = situation.aligned_rows;
  situation.aligned_columns = aligned_output && inner % width == 0;
  const Axis output_rows = walk_of_rows(output, args.dim).axis(0);
  problem.output_row_gap = output_rows.stride;
  situation.even_rows = output_rows.size;
  situation.adjacent_columns = output_rows.stride == 1;
  for (int i = 0; i < args.inputs.size(); ++i) {
    const TensorView& input = args.inputs[i];
    const Walk rows = walk_of_rows(input, args.dim);
    if (!rows.fits_indexer()) return kTooManyAxes;
    const int64_t step = input.strides[args.dim];
    problem.inputs[i] = {input.data, rows.indexer(), input.span(), step, rows.axis(0).stride};
    const bool aligned = is_aligned(input.data, width * size_of(input.dtype));
    situation.aligned_starts = situation.aligned_starts && aligned;
    situation.even_rows = smaller(situation.even_rows, rows.axis(0).size);
    situation.adjacent_columns = situation.adjacent_columns && rows.axis(0).stride == 1;
    situation.even_vectors = situation.even_vectors && step == 1 && rows.rank() <= 1 &&
                             rows.strides_are_multiples_of(width) && aligned;
    situation.in_place = situation.in_place || input.data == output.data;
    situation.contiguous_inputs = situation.contiguous_inputs && input.is_contiguous();
    situation.aligned_columns =
        situation.aligned_columns && rows.splits_into_packs(width) && step % width == 0 && aligned;
  }
  return variant ? plan_variant(situation, *variant) : plan_fastest(situation);
}

}  // namespace warpsmith::softmax
