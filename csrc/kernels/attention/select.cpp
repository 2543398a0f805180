#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/attention/planning.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {
namespace {

// With more, a tile of wgmma's is worth its empty rows.
constexpr int kMostDecodingQueries = 16;
// Up to here the launch is most of any kernel's time.
constexpr double kFewScores = 1 << 16;
// Merging the pieces takes about as long as this many.
constexpr int kFewestTilesInPiece = 6;
// With less work, fewer parts to merge are worth more than more loads in flight. On an H200, at
// half of this, 4, 6 and 8 warps took 41.6, 38.6 and 38.8 us; at twice, 143, 130 and 127.
constexpr int kFewChunksAnSm = 256;
constexpr int kWarpsForFewChunks = 6;
// What one block reads in the time that merging through a second kernel would take: 512 keys of
// size 64 take about 7 us either way.
constexpr double kBytesInMerge = 128 << 10;
// How far above its share of the bandwidth one SM can read: an estimate.
constexpr double kSmHeadroom = 1.1;
constexpr int kSampledJobs = 8;
// Of each warp's keys and values: on an H200, 6% off a short call. With more sequences, finding
// them twice costs what that saves.
constexpr int kPrefetchedBytes = 8 << 10;
constexpr int kMostSamplesToPrefetch = 64;

// In proportion to its time.
double cost_of(const WgmmaShape& shape, const Problem& problem, int sms) {
  const int sequences = larger(problem.sequences, 1);
  Job job;
  job.queries.length = static_cast<int>(ceil_div(problem.queries, sequences));
  job.keys.length = static_cast<int>(ceil_div(problem.keys, sequences));
  const Band band = problem.band(job);
  const int64_t tiles = ceil_div(job.queries.length, shape.rows());
  const int64_t sampled = smaller<int64_t>(tiles, kSampledJobs);
  int64_t steps = 0;
  for (int i = 0; i < sampled; ++i) {
    const int row = static_cast<int>((2 * i + 1) * tiles / (2 * sampled)) * shape.rows();
    const int end = band.end(smaller(row + shape.rows(), job.queries.length) - 1);
    steps += larger<int64_t>(1, ceil_div(end, shape.columns) - band.begin(row) / shape.columns);
  }
  double turns =
      1.0 * problem.samples * problem.heads * sequences * static_cast<double>(tiles) / sms;
  // Uneven jobs fill the last turn's gaps.
  turns = problem.reach_ahead == 0 ? larger(turns, 1.0) : std::ceil(turns);
  // A block's first step overlaps with nothing.
  const double all_steps = turns * static_cast<double>(steps) / static_cast<double>(sampled) + 1;
  return all_steps * shape.rows() * shape.columns * shape.width / shape.teraflops;
}

int fastest_shape(const Problem& problem, int sms) {
  const int width = larger(problem.query.width, problem.value.width);
  const bool is_plain =
      problem.is_plain() && problem.mask.data == nullptr && problem.sinks.data == nullptr;
  int best = -1;
  double least = 0;
  for (int i = 0; i < static_cast<int>(std::size(kWgmmaShapes)); ++i) {
    const WgmmaShape& shape = kWgmmaShapes[i];
    if (shape.width < width || (shape.scores == Scores::kAny) != problem.dropout.is_on()) continue;
    if (shape.scores == Scores::kPlain && !is_plain) continue;
    const double cost = cost_of(shape, problem, sms);
    if (best < 0 || cost < least) {
      best = i;
      least = cost;
    }
  }
  return best;
}

void reserve_partials(Plan& plan, int64_t count, WorkspaceLayout& layout) {
  plan.split.partial_width = plan.width;
  layout.reserve(plan.split.partials,
                 count * plan.problem.heads * plan.problem.queries * plan.split.pitch());
}

// Where the queries alone would leave most SMs idle.
void cut_keys(Plan& plan, int sms, WorkspaceLayout& layout) {
  Schedule& schedule = plan.schedule;
  const int columns = kWgmmaShapes[plan.shape].columns;
  const int64_t tiles = ceil_div(plan.problem.keys, columns);
  const int64_t most = smaller<int64_t>(sms / schedule.jobs, tiles / kFewestTilesInPiece);
  if (most < 2) return;
  schedule.piece_keys = static_cast<int>(ceil_div(tiles, most) * columns);
  schedule.pieces = static_cast<int>(ceil_div(plan.problem.keys, schedule.piece_keys));
  schedule.jobs *= schedule.pieces;
  plan.split.ranges = schedule.pieces;
  reserve_partials(plan, int64_t{plan.problem.samples} * schedule.pieces, layout);
}

void use_pages(Plan& plan, const Args& args, const Pages& pages) {
  Problem& problem = plan.problem;
  plan.paging = {pages.table,
                 pages.table_pitch,
                 pages.lengths,
                 static_cast<int>(args.key.sizes[0]),
                 Divisor(problem.keys),
                 args.key.dtype,
                 {pages.scales[0], pages.scales[1]}};
  problem.keys = static_cast<int>(smaller<int64_t>(pages.table_width * problem.keys, kLongest));
}

// Makes twice the samples, which all begin at the first sequence's query. Or says why it cannot.
const char* use_bundles(Plan& plan, const Args& args, const Pages& pages) {
  if (plan.variant != Variant::kDecoding) return "it takes no bundles";
  if (args.window > 0 || args.sinks || args.statistics != nullptr || pages.query_starts != nullptr)
    return "bundles go with no window, sinks, statistics or packed queries";
  if (pages.most_queries < 1 || pages.most_queries > kMostDecodingQueries)
    return "a bundle has from 1 to 16 sequences";
  Problem& problem = plan.problem;
  plan.paging.bundles = pages.bundles;
  plan.paging.tokens = problem.samples;
  plan.paging.few = problem.queries = static_cast<int>(pages.most_queries);
  problem.samples *= 2;
  problem.reach_ahead = kLongest;
  for (Heads* heads : {&problem.query, &problem.output})
    heads->token = std::exchange(heads->sample, 0);
  return nullptr;
}

Selection<Plan> plan_naive(Plan plan) {
  const Problem& problem = plan.problem;
  if (problem.is_packed()) return Refusal{"it takes no packed sequences"};
  const double scores = 1.0 * problem.samples * problem.heads * problem.queries * problem.keys;
  if (scores > 0x1p36) return Refusal{"the scores would take more than 256 GiB"};
  plan.workspace_bytes = static_cast<size_t>(scores) * sizeof(float);
  return plan;
}

Selection<Plan> plan_tiles(Plan plan, const Args& args, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  plan.tensor_cores = plan.variant != Variant::kTiled;
  if (plan.tensor_cores) {
    if (const char* reason = tensor_core_refusal(plan.variant, problem, {}, facts))
      return Refusal{reason};
  }
  const Tiles tiles = forward_tiles(plan.tensor_cores, plan.width,
                                    problem.is_plain() && !args.pages, facts.code_capability);
  plan.warps = tiles.warps;
  plan.shared_bytes = tiles.forward_bytes();
  if (plan.shared_bytes > facts.shared_bytes_per_block) return kNoRoom;
  const bool is_wgmma = plan.variant == Variant::kWgmma;
  if (is_wgmma) plan.shape = fastest_shape(problem, facts.sm_count);

  WorkspaceLayout layout;
  const int rows = is_wgmma ? kWgmmaShapes[plan.shape].rows() : tiles.rows;
  const auto schedule = schedule_of(args, problem, rows, /*rows_are_keys=*/false, layout);
  if (!schedule) return Refusal{schedule.reason()};
  plan.schedule = schedule.plan();
  if (is_wgmma && !args.causal && !args.packing && args.dropout == 0)
    cut_keys(plan, facts.sm_count, layout);
  plan.blocks = is_wgmma ? smaller(plan.schedule.jobs, facts.sm_count) : plan.schedule.jobs;
  const bool is_uneven = args.causal || args.mask || args.packing;
  if (is_uneven && plan.blocks < plan.schedule.jobs) layout.reserve(plan.schedule.taken, 1);
  reserve_cells(problem, /*by_queries=*/true, /*by_keys=*/false, layout);
  plan.workspace_bytes = layout.bytes();
  return plan;
}

Selection<Plan> plan_decoding(Plan plan, const Args& args, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  if (problem.is_packed()) return Refusal{"it takes no packed sequences"};
  if (problem.queries > kMostDecodingQueries) return Refusal{"there are more than 16 queries"};
  if (args.pages) use_pages(plan, args, *args.pages);
  plan.paging.dtype = args.key.dtype;
  if (args.pages && args.pages->bundles != nullptr) {
    if (const char* reason = use_bundles(plan, args, *args.pages)) return Refusal{reason};
  }
  if (plan.variant == Variant::kBlockDecoding && args.key.dtype == DType::kBits8)
    return Refusal{"it takes no fp8 cache"};
  const char* no_tensor_cores = tensor_core_refusal(Variant::kMma, problem, {}, facts);
  plan.tensor_cores = no_tensor_cores == nullptr;
  if (plan.variant == Variant::kBlockDecoding && !plan.tensor_cores)
    return Refusal{no_tensor_cores};
  Split& split = plan.split;
  // With 8 warps, 64 KiB are on their way to an SM. Turing's copies are plain loads, which a ring
  // would not hide and nothing waits for.
  split.stages = plan.tensor_cores && plan.width == kPanelWidth ? 3 : 2;
  if (facts.code_capability < 80) split.stages = 1;
  const int bytes = decoding_bytes(plan.tensor_cores, plan.width, split.stages);
  if (bytes > facts.shared_bytes_per_block) return kNoRoom;

  split.row_tiles = static_cast<int>(ceil_div(int64_t{problem.group} * problem.queries, kWarpRows));
  const int64_t rows = int64_t{problem.heads} * problem.queries;
  const int64_t streams = int64_t{problem.heads / problem.group} * split.row_tiles;
  const int64_t chunks =
      problem.samples * (ceil_div(problem.keys, kChunkKeys) + kChunksToStart + 1);
  if (chunks > kMaxBlocks / 2 || rows > kMaxBlocks / larger(problem.samples, 1))
    return kTooManyJobs;
  if (streams * problem.samples == 0) return plan;

  int most_warps = smaller(kMostDecodingWarps, facts.shared_bytes_per_block / bytes);
  split.streams = static_cast<int>(streams);
  if (plan.variant == Variant::kBlockDecoding) {
    split.partial_width = plan.width;
    plan.warps = most_warps;
    plan.blocks = split.streams * problem.samples;
    plan.shared_bytes = plan.warps * bytes;
    return plan;
  }
  const int64_t chunks_an_sm = chunks * streams / facts.sm_count;
  if (plan.tensor_cores && plan.width > kPanelWidth && chunks_an_sm < kFewChunksAnSm)
    most_warps = smaller(most_warps, kWarpsForFewChunks);
  const int64_t ranges = larger<int64_t>(1, int64_t{facts.sm_count} * most_warps / streams);
  split.ranges = static_cast<int>(smaller(ranges, chunks / kFewestChunks));
  const int64_t workers = split.ranges * streams;
  plan.warps = static_cast<int>(smaller<int64_t>(most_warps, ceil_div(workers, facts.sm_count)));
  plan.blocks = static_cast<int>(ceil_div(workers, plan.warps));
  // Over half an SM's. Starting early, beside another kernel, blocks would else bunch on some SMs.
  plan.shared_bytes = larger(plan.warps * bytes, facts.shared_bytes_per_sm / 2);
  if (args.pages && facts.has_dependent_launch() && problem.samples <= kMostSamplesToPrefetch)
    split.prefetched_keys = kPrefetchedBytes / (2 * plan.width * size_of(args.key.dtype));
  if (split.ranges == 1 && plan.paging.bundles == nullptr) return plan;
  WorkspaceLayout layout;
  layout.reserve(split.parts, int64_t{2} * problem.samples);
  reserve_partials(plan, int64_t{split.ranges} + problem.samples, layout);
  plan.workspace_bytes = layout.bytes();
  return plan;
}

// Paged sequences may be of any length up to the table's, so only the longest is counted on.
bool beats_cutting(const Plan& plan, const DeviceFacts& facts) {
  const Problem& problem = plan.problem;
  const int seen = smaller(problem.keys, problem.queries + problem.reach_back);
  const double bytes = 4.0 * seen * plan.width;
  const double share = plan.paging.lengths != nullptr ? 0 : bytes * plan.blocks / facts.sm_count;
  const auto waves = static_cast<double>(ceil_div(plan.blocks, facts.sm_count));
  return waves <= 2 && waves * bytes <= kSmHeadroom * share + kBytesInMerge;
}

Selection<Plan> plan_for(Variant variant, const Args& args, const Problem& problem,
                         const DeviceFacts& facts) {
  Plan plan{variant, problem};
  plan.width = padded_width(problem);
  if (problem.dropout.is_on() && (variant == Variant::kNaive || variant >= Variant::kDecoding))
    return Refusal{"it takes no dropout"};
  if (variant >= Variant::kDecoding) return plan_decoding(plan, args, facts);
  if (args.pages) return Refusal{"it takes no pages"};
  return variant == Variant::kNaive ? plan_naive(plan) : plan_tiles(plan, args, facts);
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const auto problem = describe(args);
  if (!problem) return Refusal{problem.reason()};
  if (variant) return plan_for(*variant, args, problem.plan(), facts);
  if (auto plan = plan_for(Variant::kBlockDecoding, args, problem.plan(), facts);
      plan && beats_cutting(plan.plan(), facts)) {
    return plan;
  }
  if (args.pages) return plan_for(Variant::kDecoding, args, problem.plan(), facts);
  for (const Variant faster : {Variant::kDecoding, Variant::kWgmma, Variant::kMma}) {
    if (auto plan = plan_for(faster, args, problem.plan(), facts)) return plan;
  }
  return plan_for(Variant::kTiled, args, problem.plan(), facts);
}

Selection<PagedPlan> select(const PagedArgs& args, const DeviceFacts& facts,
                            std::optional<Variant> variant) {
  const auto described = describe(args);
  if (!described) return Refusal{described.reason()};
  if (!args.pages || args.pages->query_starts == nullptr || args.query.sizes[0] != 1)
    return Refusal{"there are no pages, or the queries are not packed"};
  const Pages& pages = *args.pages;
  const Problem& whole = described.plan();
  // Beside long sequences, the short ones get one tile of rows, since most of them have one query.
  const int64_t most = std::clamp<int64_t>(pages.most_queries, 1, larger(whole.queries, 1));
  const int few =
      most <= kMostDecodingQueries ? static_cast<int>(most) : larger(1, kWarpRows / whole.group);

  // For the decoding kernels, every sequence is a sample that begins at the first token.
  Args by_sample = args;
  for (TensorView* view : {&by_sample.query, &by_sample.output}) {
    view->sizes[0] = pages.sequences;
    view->strides[0] = 0;
    view->sizes[2] = few;
  }
  const auto decoding = select(by_sample, facts, variant);
  if (!decoding) return Refusal{decoding.reason()};
  if (decoding.plan().tensor_cores && !(whole.query.in_vectors && whole.output.in_vectors))
    return Refusal{"the tokens do not begin on 16-byte boundaries"};
  PagedPlan plan{decoding.plan().variant, decoding.plan(), {}, decoding.plan().workspace_bytes};
  plan.few.problem.query.token = args.query.strides[2];
  plan.few.problem.output.token = args.output.strides[2];
  Paging& paging = plan.few.paging;
  paging.query_starts = pages.query_starts;
  paging.tokens = whole.queries;
  paging.few = few;
  if (most <= few) return plan;

  Plan tiled{Variant::kMma, whole, {}, paging};
  tiled.width = plan.few.width;
  tiled.problem.keys = plan.few.problem.keys;
  tiled.problem.query_starts = pages.query_starts;
  tiled.problem.sequences = static_cast<int>(pages.sequences);
  if (!plan.few.tensor_cores || paging.dtype == DType::kBits8) tiled.variant = Variant::kTiled;
  const auto many = plan_tiles(tiled, args, facts);
  if (!many) return Refusal{many.reason()};
  plan.many = many.plan();
  plan.workspace_bytes += many.plan().workspace_bytes;
  return plan;
}

const char* slower_than_pytorch(const Workload& work, const DeviceFacts& facts) {
  if (work.scores <= kFewScores && !work.with_dropout) return nullptr;
  if (work.queries <= kMostDecodingQueries && !work.with_backward) return nullptr;
  if (work.dtype == DType::kFloat32 || work.width % vector_width(work.dtype) != 0)
    return "PyTorch is faster for float32, and for head sizes that are no multiple of 8";
  if (facts.has_hopper_kernels) return nullptr;
  // PyTorch's FlashAttention takes no mask, so with one we face a kernel of half its speed.
  if (work.with_mask && !work.with_dropout && facts.has_mma(work.dtype)) return nullptr;
  if (work.with_dropout || (work.with_backward && work.width > kWidestKeyGradients))
    return "dropout, and training with head sizes above 128, are tuned only for Hopper";
  return "nothing makes our win over PyTorch certain on this GPU, and `warpsmith tune` has not "
         "measured it";
}

Contest contest_of(const Workload& work) {
  constexpr const char* kKinds[2][2] = {{"attention", "attention in training"},
                                        {"masked attention", "masked attention in training"}};
  const bool decodes = work.queries <= kMostDecodingQueries && !work.with_backward;
  const bool is_usual =
      !work.with_dropout && work.width <= 128 && work.width % vector_width(work.dtype) == 0;
  const char* kind = decodes ? "decoding attention" : kKinds[work.with_mask][work.with_backward];
  return {is_usual ? kind : nullptr, work.dtype, 4 * work.scores * static_cast<double>(work.width)};
}

}  // namespace warpsmith::attention
