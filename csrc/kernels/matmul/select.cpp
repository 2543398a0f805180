#include "kernels/matmul/operands.h"
#include "kernels/matmul/wgmma_shapes.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {
namespace {

// A product of no more multiply-adds than this would leave nearly all of a tile empty.
constexpr int64_t kTinyProduct = 4096;
constexpr int64_t kFewestWeightsForWgmma = 3 << 20;
constexpr int kBandTiles = 16;
constexpr int kFewestStepsInSlice = 4;
// With less of b for each block, the streaming kernel's start is most of its time.
constexpr int64_t kFewestStreamedBytes = 64 << 10;

constexpr Refusal kTooManyBlocks{"a block for every tile is more than a grid holds"};

// A block for each tile. Where `resident` blocks fit the GPU at once and the last wave would be at
// most half full, its tiles are split along K, into slices of at least `fewest_steps`.
Selection<Plan> plan_tiles(Plan plan, TileSize tile, int resident = 0, int fewest_steps = 1) {
  Problem& problem = plan.problem;
  Tiling& tiling = problem.tiling;
  tiling.tile_rows = tile.rows;
  tiling.tile_columns = problem.epilogue.gated ? tile.columns / 2 : tile.columns;
  tiling.steps = static_cast<int>(ceil_div(problem.k, tile.depth));
  if (tiling.count_patches(problem.batches, problem.m, problem.n) > kMaxBlocks - resident)
    return kTooManyBlocks;
  tiling.cover(problem.batches, problem.m, problem.n, kBandTiles);
  if (const int tail = resident == 0 ? 0 : tiling.patches % resident; tail > 0) {
    tiling.split_last(tail, smaller(resident / tail, tiling.steps / fewest_steps));
  }
  plan.blocks = tiling.jobs();
  return plan;
}

Selection<Plan> plan_elements(Plan plan) {
  const Problem& problem = plan.problem;
  plan.blocks = ceil_div(problem.batches * problem.m * problem.n, kElementThreads);
  if (plan.blocks > kMaxBlocks)
    return Refusal{"a thread for every result is more than a grid holds"};
  return plan;
}

Selection<Plan> plan_staged(Plan plan, TileSize tile, int resident) {
  align_operands(plan, Lines::kWholeVectors);
  return plan_tiles(plan, tile, resident, kFewestStepsInSlice);
}

Selection<Plan> plan_mma(Plan plan, const DeviceFacts& facts) {
  const MmaShape shape = mma_shape(facts.code_capability);
  plan.shape = facts.code_capability;
  const int fitting = facts.shared_bytes_per_sm / (shape.shared_bytes() + facts.reserved_bytes());
  return plan_staged(plan, shape.tile(size_of(plan.dtype)),
                     smaller(shape.blocks_an_sm, fitting) * facts.sm_count);
}

// One matrix of an operand whose lines are aligned by the time of the launch.
TensorView first_matrix(const Plan& plan, const Operand& operand, int rows) {
  return {nullptr, plan.dtype, {rows, plan.problem.k}, {operand.row_stride, 1}};
}

Selection<Plan> plan_streaming(Plan plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  const Epilogue& work = problem.epilogue;
  if (problem.m > kStreamingRows) return Refusal{"it is for at most 16 rows"};
  if (problem.k % vector_width(plan.dtype) != 0) return Refusal{"K is not whole 16-byte vectors"};
  align_operands(plan, Lines::kAlongK);
  const int64_t* strides = problem.b[0].batch_strides;
  projection::Args args{first_matrix(plan, problem.a, problem.m)};
  args.weights.push_back({first_matrix(plan, problem.b[0], problem.n), {}, work.bias});
  if (work.gated) {
    if (!std::equal(strides, strides + 2, problem.b[1].batch_strides))
      return Refusal{"the batches of b and of up are not equally far apart"};
    args.weights.push_back({first_matrix(plan, problem.b[1], problem.n)});
  }
  args.format.bits = 8 * size_of(plan.dtype);
  args.output =
      TensorView::contiguous(work.output, plan.dtype, {problem.batches * problem.m, problem.n});
  args.epilogue = {work.activates, work.activation, work.gated, work.residual, work.kept};
  args.batches = {static_cast<int>(problem.batches),
                  problem.inner_batches,
                  {problem.a.batch_strides[0], problem.a.batch_strides[1]},
                  {strides[0], strides[1]}};
  const auto planned = select(args, facts);
  if (!planned) return Refusal{planned.reason()};
  plan.few_rows = planned.plan();
  plan.blocks = plan.few_rows.blocks;
  return plan;
}

// A block takes whole rows of b, and the SMs take one block at a time.
bool streams_well(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  const int64_t bytes = int64_t{problem.n} * problem.k * size_of(plan.dtype);
  if (plan.blocks > facts.sm_count) return bytes >= kFewestStreamedBytes;
  return plan.few_rows.segment >= problem.k || 2 * plan.blocks > facts.sm_count;
}

Selection<Plan> plan_hopper(Plan plan, const Args& args, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  if (!facts.has_hopper_kernels)
    return Refusal{"wgmma needs a Hopper GPU and a library built for 9.0a"};
  if (size_of(plan.dtype) != 2) return Refusal{"it is for float16 and bfloat16"};
  plan.shared.ragged = problem.n % vector_width(plan.dtype) != 0;
  if (plan.shared.ragged && problem.epilogue.gated)
    return Refusal{"gated rows must be whole 16-byte vectors"};
  if (problem.batches * ceil_div(problem.m, 32) * ceil_div(problem.n, 16) > kMaxBlocks / 2)
    return kTooManyBlocks;
  align_operands(plan, Lines::kAny);
  plan.shared.b_is_settled = args.b_is_settled && !args.extension && plan.repacks[1].lines == 0 &&
                             plan.repacks[2].lines == 0;
  plan_wgmma(plan, facts);
  return plan;
}

bool needs_wgmma(const Args& args) {
  return args.extension || !args.beside.empty();
}

Selection<Plan> plan_variant(Plan plan, Variant variant, const Args& args,
                             const DeviceFacts& facts) {
  plan.variant = variant;
  if (plan.problem.batches == 0) return plan;
  if (plan.problem.k == 0) return plan_elements(plan);
  if (needs_wgmma(args) && variant != Variant::kWgmma) return Refusal{"it takes one a and one b"};
  if (plan.problem.scales.exist() && variant != Variant::kWgmma) {
    if (variant != Variant::kMma) return Refusal{"it does not take fp8"};
    if (!facts.has_fp8_mma())
      return Refusal{"fp8 products need Ada or later, and code built for it"};
    return plan_staged(plan, kFp8Mma.tile(2), facts.sm_count);
  }
  switch (variant) {
    case Variant::kShared:
      return plan_tiles(plan, kSharedTile);
    case Variant::kRegisters4x4:
      return plan_tiles(plan, kRegisters4x4Tile);
    case Variant::kRegisters8x8:
      return plan_tiles(plan, kRegisters8x8Tile);
    case Variant::kVectorized:
      align_operands(plan, Lines::kAny);
      return plan_tiles(plan, kRegisters8x8Tile);
    case Variant::kPipelined:
      if (plan.dtype != DType::kFloat32) return Refusal{"it is for float32"};
      return plan_staged(plan, kPipelinedTile, 2 * facts.sm_count);
    case Variant::kMma:
      if (!facts.has_mma(plan.dtype)) return Refusal{"Turing's tensor cores take only float16"};
      if (plan.dtype == DType::kFloat32 && !args.allow_tf32) return Refusal{"TF32 is not allowed"};
      return plan_mma(plan, facts);
    case Variant::kWgmma:
      return plan_hopper(plan, args, facts);
    case Variant::kStreaming:
      return plan_streaming(plan, facts);
    default:
      return plan_elements(plan);
  }
}

// Each streaming block reads all of a. With several rows and a large b, that makes it up to 15%
// slower than wgmma.
bool outruns_streaming(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  if (!facts.has_hopper_kernels || size_of(plan.dtype) != 2 ||
      problem.n % vector_width(plan.dtype) != 0)
    return false;
  const int64_t rows_of_b = problem.batches * problem.n * (problem.epilogue.gated ? 2 : 1);
  if (problem.m > 8 && rows_of_b >= kFewestWeightsForWgmma / problem.k) return true;
  // So long an input does not fit in shared memory, and b would be read in several passes.
  const bool is_long = 2 * int64_t{problem.m} * problem.k > facts.shared_bytes_per_block / 2;
  return problem.m > 4 && rows_of_b > int64_t{is_long ? 8 : 32} * facts.sm_count;
}

Selection<Plan> plan_fastest(const Plan& plan, const Args& args, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  if (needs_wgmma(args)) return plan_variant(plan, Variant::kWgmma, args, facts);
  if (problem.scales.exist()) {
    const Variant variant = facts.has_hopper_kernels ? Variant::kWgmma : Variant::kMma;
    return plan_variant(plan, variant, args, facts);
  }
  const int64_t results = int64_t{problem.m} * problem.n;
  if (problem.k == 0 || results <= kTinyProduct / problem.k)
    return plan_variant(plan, Variant::kCoalesced, args, facts);
  // Copying b would triple the traffic that streaming is there to save. A caller whose b is settled
  // streams it by itself, where that is faster.
  if (!outruns_streaming(plan, facts) && !args.b_is_settled && !problem.b[0].transposed &&
      has_aligned_lines(plan, problem.b[0], problem.n)) {
    if (auto streaming = plan_variant(plan, Variant::kStreaming, args, facts);
        streaming && streams_well(streaming.plan(), facts))
      return streaming;
  }
  for (const Variant variant : {Variant::kWgmma, Variant::kMma, Variant::kPipelined}) {
    if (auto tiled = plan_variant(plan, variant, args, facts)) return tiled;
  }
  return plan_variant(plan, Variant::kVectorized, args, facts);
}

double flops_of(const Problem& problem) {
  return 2.0 * static_cast<double>(problem.batches) * problem.m * problem.n * problem.k;
}

// Whether PyTorch needs a second kernel for the epilogue.
bool is_fused(const Plan& plan) {
  return plan.problem.epilogue.activates || plan.problem.epilogue.residual != nullptr;
}

bool has_aligned_rows(const Plan& plan) {
  return (plan.variant == Variant::kWgmma ? !plan.shared.ragged
                                          : plan.problem.n % vector_width(plan.dtype) == 0) &&
         plan.repacks[0].lines == 0 && plan.repacks[1].lines == 0;
}

// On a GPU that nobody has measured. With few rows, both sides are bound by reading b, and we save
// a launch. Otherwise we save a pass over the output. At 150 FLOPs a byte, that outweighs a main
// loop that is 15% slower than cuBLAS's as long as K is below about 2,000.
bool is_sure_to_win(const Plan& plan, const DeviceFacts& facts) {
  if (!is_fused(plan) || size_of(plan.dtype) != 2 || !facts.has_mma(plan.dtype)) return false;
  if (plan.variant == Variant::kStreaming) return true;
  return plan.variant == Variant::kMma && plan.problem.k <= 2048 &&
         plan.problem.tiling.whole_patches >= facts.sm_count;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const auto described = describe(args);
  if (!described) return described;
  const auto chosen = variant ? plan_variant(described.plan(), *variant, args, facts)
                              : plan_fastest(described.plan(), args, facts);
  if (!chosen) return chosen;

  Plan plan = chosen.plan();
  const Tiling& tiling = plan.problem.tiling;
  plan.partials_offset = plan.workspace_bytes;
  plan.workspace_bytes += plan.few_rows.workspace_bytes;
  if (plan.schedule.shared_steps > 0 && !plan.schedule.paired)
    plan.workspace_bytes += plan.blocks * kWgmmaShapes[plan.shape].fixup_bytes();
  plan.workspace_bytes += sizeof(float) * tiling.split_tiles() * tiling.slices * tiling.tile_rows *
                          2 * plan.problem.half_width();
  return plan;
}

Contest contest_of(const Plan& plan) {
  const Problem& problem = plan.problem;
  const double flops = flops_of(problem);
  const auto of_kind = [&](const char* kind) { return Contest{kind, plan.dtype, flops}; };
  if (problem.batches != 1 || !has_aligned_rows(plan)) return of_kind(nullptr);
  if (plan.variant == Variant::kStreaming) {
    // Reading b is the work, whatever the rows.
    const char* kind = is_fused(plan) ? "fused GEMM of few rows" : "GEMM of few rows";
    return {kind, plan.dtype, flops / problem.m};
  }
  if (plan.variant == Variant::kMma && plan.dtype == DType::kFloat32) return of_kind("TF32 GEMM");
  return of_kind(is_fused(plan) ? "fused GEMM" : "GEMM");
}

const char* slower_than_cublas(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  const double flops = flops_of(problem);
  // Below this the host's time is what counts, and ours is the shorter.
  if (flops < 1e7) return nullptr;
  if (!facts.has_hopper_kernels) {
    return is_sure_to_win(plan, facts) ? nullptr
                                       : "nothing makes our win over cuBLAS certain on this GPU, "
                                         "and `warpsmith tune` has not measured it";
  }
  if (plan.variant != Variant::kStreaming && problem.m <= kStreamingRows &&
      problem.batches * problem.n < facts.sm_count) {
    return "a few long dot products leave most of a tile empty";
  }
  if (plan.variant == Variant::kMma && plan.dtype == DType::kFloat32)
    return "cuBLAS measured faster in TF32";
  if (plan.variant == Variant::kPipelined) {
    // With a bias, cuBLAS has few kernels to choose from. On an H200 a small layer then takes it
    // 0.8 to 2.2 times as long as us, and the host twice as long.
    const bool is_small_layer = problem.epilogue.bias != nullptr && problem.batches == 1 &&
                                flops < 1e9 && problem.m <= 256 &&
                                smaller(problem.n, problem.k) >= 512;
    return is_small_layer ? nullptr : "cuBLAS measured faster in float32";
  }
  if (plan.variant == Variant::kWgmma && problem.batches > 1 &&
      larger(problem.m, problem.n) <= 32 && smaller(problem.m, problem.n) > 16) {
    return "cuBLAS measured faster on batches of matrices with sides of 17 to 32";
  }

  // About one wave of tiles, where cuBLAS has more sizes with which to fill it. It loses that lead
  // if it needs a second kernel for the epilogue, or meets a row that is not aligned.
  const bool is_plain = !is_fused(plan) && has_aligned_rows(plan);
  if (plan.variant == Variant::kWgmma && is_plain && flops > 1e9 && flops < 16e9 &&
      problem.k > 512 && smaller(problem.m, problem.n) > 64) {
    return "cuBLAS measured faster on plain products of 1 to 16 GFLOP, with K above 512 and M and "
           "N above 64";
  }
  return nullptr;
}

}  // namespace warpsmith::matmul
